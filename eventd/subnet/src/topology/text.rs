//! From the bytes that editors and terminals save to lines.

/// UTF-16 is told by its byte order mark. What is not UTF-8 is taken for Latin-1.
pub fn decode(bytes: Vec<u8>) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = rest.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect();
        String::from_utf16_lossy(&units)
    };
    match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes)
            .unwrap_or_else(|error| error.as_bytes().iter().copied().map(char::from).collect()),
    }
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
