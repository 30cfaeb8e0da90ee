//! What the parser refuses, and how it says so.

use uhca_subnet::topology::{MAX_INCLUDES, MAX_LINE, MAX_NODES, MAX_WARNINGS};

use super::*;

/// In a file `'` stands for `"`, and `;` ends a line.
const CASES: &[(&str, &str)] = &[
    ("", "t: it has no Switch or Ca line"),
    ("\x1f\0", "t:1: this is not text"),
    ("Switch 'a'", "t:1: expected the number of ports, but found `\"a\"`"),
    ("Switch 255 'a'", "t:1: the number of ports must be from 1 to 254, and not `255`"),
    ("Ca 1 a", "t:1: expected the node's id between two `\"`, but found `a`"),
    ("Ca 1 'a", "t:1: the node's id has no closing"),
    ("Ca 1 'a@b'", "t:1: the id \"a@b\" must not"),
    ("Ca 1 'a';;Ca 1 'a'", "t:3: the node \"a\" is defined already, at t:1"),
    (
        "Ca 2 'a';[1] 'b';Swtich 2 'b';[1] 'a'",
        "t:2: \"a\"[1] leads to the node \"b\", which is not",
    ),
    ("Ca 1 'a';[0] 'b'", "t:2: the port's number must be from 1 to 254"),
    ("Ca 1 'a';[2] 'b'", "t:2: \"a\" has no port 2, only 1"),
    ("Ca 1 'a';[1] 'b' w=99", "t:2: the width is a mask from 1 to 31, and not 99"),
    ("Ca 1 'a';[1] 'b'", "t:2: \"a\"[1] leads to the node \"b\", which is not defined"),
    ("Ca 1 'a';[1] 'b'[2];Ca 1 'b'", "t:2: \"b\" has no port 2, only 1"),
    ("Ca 1 'a';[1] 'b';Ca 1 'b'", "t:2: \"a\"[1] leads to \"b\"[1], but the node at t:3 has no"),
    ("Ca 2 'a';[1] 'b';[2] 'b';Ca 1 'b';[1] 'a'", "but at t:5 that port leads to \"a\"[1]"),
    ("Ca 1 'a';[1] 'b';Ca 1 'b';@[1] 'x'", "but at t:4 that port has an alias"),
    ("Ca 3 'a';@[1] 'x';[2] '@x';[3] '@x'", "t:4: \"a\"[3] leads to \"a\"[1], but at t:2"),
    ("Ca 2 'a';@[1] 'x';@[2] 'x'", "t:3: the alias \"x\" is defined already, at t:2"),
    ("Ca 1 'a';[1] '@x'", "t:2: no port has the alias \"@x\""),
    ("CA 1 1", "t:1: expected CA, SW or RT, a LID, a port and a GUID, but found `CA 1 1`"),
    ("SW 1 0 0x2", "t:1: the port's number must be from 1 to 254"),
    ("SW 1 1 0x2 4x EDR - XX 2 1 0x5", "t:1: expected CA, SW or RT"),
    ("SW 1 1 0x2 4x FAST - CA 2 1 0x5", "t:1: `4xFAST` is no link rate"),
    ("SW 1 1 0x2 4x EDR - CA 2 1 0x5;SW 1 2 0x2 4x EDR - CA 2 1 0x5", "has another cable, at t:1"),
    ("caguid=5;Ca 1 'a';rtguid=5;Rt 1 'b'", "t:4: the GUID 0x5 is also that of \"a\", at t:2"),
    (";include 'none'", "t:2: cannot include \"none\": no such file"),
    ("include 'bad'", "bad:2: expected the number of ports"),
    ("include 'loop'", "loop:1: includes nest over 16 deep"),
];

#[track_caller]
fn error(text: String) -> String {
    let others = [("bad", "\r\nCa"), ("loop", "include \"loop\""), ("empty", "")];
    parse_with(text, &others).unwrap_err().to_string()
}

#[test]
fn an_error_names_the_file_the_line_and_the_cause() {
    for (text, expected) in CASES {
        let error = error(text.replace('\'', "\"").replace(';', "\n"));
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn the_limits_hold() {
    let nodes = |count, ports| (0..count).map(|n| format!("Switch {ports} \"{n}\"\n")).collect();
    assert!(error("#".repeat(MAX_LINE + 1)).starts_with("t:1: the line is longer"));
    assert!(error("include \"empty\"\n".repeat(MAX_INCLUDES + 1)).starts_with("t:10001: "));
    assert!(error(nodes(MAX_NODES + 1, 1)).starts_with("t:100001: a fabric may have up to"));
    assert!(error(nodes(16_000, 254)).starts_with("t:15749: a fabric may have up to"));
    let warnings = parse_with(nodes(50_000, 1) + &"?\n".repeat(15), &[]).unwrap().warnings;
    let last: Vec<_> = warnings[MAX_WARNINGS..].iter().map(Remark::to_string).collect();
    assert_eq!(
        last,
        [
            "t: 5 more lines are ignored, whole or in part",
            "t: it needs 50000 LIDs; a subnet has 49151"
        ]
    );
}
