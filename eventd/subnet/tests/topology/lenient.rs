//! What ibsim loads although it is wrong. It loads here too, with a warning.

use super::*;

/// Each is a file as in the errors' cases, and its first warning. All have one cable, a/1 to b/1.
const CASES: &[(&str, &str)] = &[
    ("Ca 1 'a';[1] 'b' uplink to b;Ca 1 'b';[1] 'a'", "t:2: `uplink to b` is ignored"),
    ("Ca 1 'a';[1] -> 'b'[1];Ca 1 'b';[1] 'a'", "t:2: `->` is ignored"),
    ("Ca 1 'a';[1/2] 'b'[1];Ca 1 'b';[1] 'a'", "t:2: `/2]` is ignored"),
    ("Ca 1 'a';[1] 'b'[1][spare];Ca 1 'b';[1] 'a'", "t:2: `[spare]` is ignored"),
    ("Ca 1 'a';[1](xyz) 'b';Ca 1 'b';[1] 'a'", "t:2: `(xyz)` is ignored"),
    ("Ca 1 'a';[1] 'b' 3xEDR;Ca 1 'b';[1] 'a'", "t:2: `3xedr` is ignored: `3xedr` is no link rate"),
    ("Ca 1 'a';[1] 'b' # lid 49152;Ca 1 'b';[1] 'a'", "the LID must be from 0 to 49151"),
    ("Ca 1 'a';[1] 'b' # lid 1 lmc 8;Ca 1 'b';[1] 'a'", "the LMC must be from 0 to 7"),
    ("Ca 1 'a';[1] 'b' e=fast;Ca 1 'b';[1] 'a'", "t:2: `e=fast` is ignored"),
    ("Ca with 1 'a';[1] 'b';Ca 1 'b';[1] 'a'", "t:1: `with` is ignored"),
    ("Ca 1port 'a';[1] 'b';Ca 1 'b';[1] 'a'", "t:1: `port` is ignored"),
    ("Hcas 1 'a';[1] 'b';Ca 1 'b';[1] 'a'", "t:1: `s` is ignored"),
    ("Ca 1 'a' 'x';[1] 'b';Ca 1 'b';[1] 'a'", "t:1: `\"x\"` is ignored"),
    ("Ca 1 'a' # 'x;[1] 'b';Ca 1 'b';[1] 'a'", "t:1: the description has no closing"),
    ("Ca 1 'a';[1] 'b';[1] 'x';Ca 1 'b';[1] 'a'", "t:3: `[1] \"x\"` is ignored"),
    ("Ca 1 'a';[1] 'b';[2] 'x';Ca 1 'b';[1] 'a'", "t:3: `[2] \"x\"` is ignored"),
    (
        "Ca 2 'a';[1] 'x';[1] 'b';Ca 1 'b';[1] 'a'",
        "t:3: this line replaces that of \"a\"[1] at t:2",
    ),
    ("Ca 2 'a';[1] 'b';[2] 'a'[2];Ca 1 'b';[1] 'a'", "t:3: \"a\"[2] leads to itself"),
    ("[1] 'x';Ca 1 'a';[1] 'b';Ca 1 'b';[1] 'a'", "a port's line must follow a Switch"),
    ("[cables];Ca 1 'a';[1] 'b';Ca 1 'b';[1] 'a'", "t:1: `[cables]` is ignored"),
    ("switch b is new;Ca 1 'a';[1] 'b';Ca 1 'b';[1] 'a'", "t:1: `switch b is new` is ignored"),
    ("caguid=0;Ca 1 'a';[1] 'b';Ca 1 'b';[1] 'a'", "a GUID must not be 0"),
    ("caguid=2c903;Ca 1 'a';[1] 'b';Ca 1 'b';[1] 'a'", "the GUID, in decimal or behind 0x"),
    ("vendid=0x1000000;Ca 1 'a';[1] 'b';Ca 1 'b';[1] 'a'", "vendid must be from 0 to 16777215"),
    ("devid=7 old;Ca 1 'a';[1] 'b';Ca 1 'b';[1] 'a'", "t:1: `old` is ignored"),
    ("Ca 1 'a';[1](7) 'b';Ca 1 'b';[1](7) 'a'", "t:4: the port GUID 0x7 is also that of \"a\"[1]"),
    ("Ca 1 'a';[1] 'b'(8);Ca 1 'b';[1](7) 'a'", "t:2: \"b\"[1] has the GUID 0x8 here, but 0x7"),
];

fn file(case: &str) -> String {
    case.replace('\'', "\"").replace(';', "\n")
}

#[test]
fn it_loads_with_a_warning_that_names_the_line() {
    for (text, expected) in CASES {
        let Parsed { topology, warnings, .. } = parse_with(file(text), &[]).expect(text);
        assert_eq!(cables(&topology), ["a/1 b/1 4xSDR"], "{text}");
        assert!(warnings[0].to_string().contains(expected), "{text}: {warnings:?}");
        assert_ne!(topology.nodes[0].end_ports[0].guid, topology.nodes[1].end_ports[0].guid);
    }
}

#[test]
fn ids_with_the_same_digits_get_different_guids() {
    let nodes = parse(file("Switch 1 'S-0000000000000001';Ca 1 'H-0000000000000001'")).nodes;
    assert_eq!([nodes[0].guid, nodes[1].guid], [1, 0x0200_00ff_0000_0001]);
}
