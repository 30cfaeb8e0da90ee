//! From the bytes that editors and terminals save to lines.

use std::borrow::Cow;

use encoding_rs::{UTF_8, WINDOWS_1252};

/// A byte order mark decides the encoding. A file without one is UTF-8 if it can be, and else
/// Windows-1252, which has all printable characters of Latin-1.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let unmarked = if str::from_utf8(bytes).is_ok() { UTF_8 } else { WINDOWS_1252 };
    unmarked.decode(bytes).0
}

/// Lines end in LF, CRLF or CR. Files that were joined have a byte order mark in the middle.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r'));
    lines.map(|line| line.trim_matches(|c: char| c.is_whitespace() || "\u{feff}\x1a".contains(c)))
}

/// With a space for each control character, as ibnetdiscover prints descriptions.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// The start of some text, quoted for a message.
pub fn excerpt(text: &str) -> String {
    let start: String = text.chars().take(40).collect();
    format!("`{}{}`", printable(&start), if start.len() < text.len() { "..." } else { "" })
}
