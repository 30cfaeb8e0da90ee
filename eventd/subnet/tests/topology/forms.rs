//! What the parser takes, and what it makes of it.

use uhca_control::fabric::{EndPort, NodeKind};
use uhca_control::fabric::{NodeFault, NodeId};

use super::*;

#[test]
fn ibnetdiscovers_output_is_written_back_line_for_line() {
    let records = |text: &str| text.split_once("\nvendid").unwrap().1.to_owned();
    assert_eq!(records(&topology::write(&parse(TWO_SPINE))), records(TWO_SPINE));
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let utf16 = |order: fn(u16) -> [u8; 2]| -> Vec<u8> {
        format!("\u{feff}{TWO_SPINE}").encode_utf16().flat_map(order).collect()
    };
    let variants = [
        format!("\u{feff}{}", TWO_SPINE.replace('\n', "\r\n")).into_bytes(),
        TWO_SPINE.replace('\n', "\r").into(),
        TWO_SPINE.replace('\n', " \n\n  ").into(),
        TWO_SPINE.replace("\n\n", "\n").trim_end().into(),
        TWO_SPINE.replace('\t', " \u{a0}").replace('=', " = ").into(),
        TWO_SPINE.replace("Switch", "SWITCH").replace("Ca", "ca").replace("xEDR", "Xedr").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ];
    for (index, variant) in variants.into_iter().enumerate() {
        assert_eq!(parse(variant), parse(TWO_SPINE), "variant {index}");
    }
    assert_eq!(parse(*b"Ca 1 \"a\" # \"caf\xe9\"").nodes[0].description, "café");
}

#[test]
fn chassis_text_and_full_port_data_are_read() {
    let topology = parse(
        r#"Chassis 1 (guid 0x8f10400411f56)
Hostname: rack
# Spine Nodes
vendid=0x2c9
devid=0xcb20
sysimgguid=0xa0		# Chassis 1 (rack) slot 2
switchguid=0xb0(b1)	# ISR9288 Spine 1 Chip 1
Switch	24 "S-00000000000000b0"		# "a "big" #1 lid 9" enhanced port 0 lid 7 lmc 1
[3][ext 6]	"H-00000000000000c0"[2][ext 1](c0) 		# "w=99 2xSDR" lid 12 4xFDR10 s=4 w=2 v=4 (scp)
[4]	"R-00000000000000d0"[1](d1) 		# "r" lid 65535 ????? s=0 w=8 v=4 slot 4

Non-Chassis Nodes

caguid=0xc0
Ca	2 "H-00000000000000c0"		# "w=99 2xSDR" (scp)
[1](c5) 	"R-00000000000000d0"[2] (d2) 		# lid 65535 lmc 0 "r" lid 0 2xXDR
[2](c0) 	"S-00000000000000b0"[3][ext 6]		# lid 12 lmc 2 "a "big" #1 lid 9" lid 7 4xFDR10
Rt	2 "R-00000000000000d0"		# "r"
[1](d1) 	"S-00000000000000b0"[4]		# lid 0 lmc 0 "" lid 7 12x???
[2](d2) 	"H-00000000000000c0"[1] (c5) 		# lid 0 lmc 0 "" lid 0 2xXDR
"#,
    );
    let [switch, hca, router] = &topology.nodes[..] else { panic!("{topology:?}") };
    let end = |guid, lid, lmc| EndPort { guid, lid, lmc };
    assert_eq!((switch.vendor_id, switch.device_id, switch.system_guid), (0x2c9, 0xcb20, 0xa0));
    assert_eq!((&*switch.description, switch.enhanced_port_0), ("a \"big\" #1 lid 9", true));
    assert_eq!(switch.end_ports, [end(0xb1, 7, 1)]);
    assert_eq!((hca.vendor_id, hca.system_guid), (0, 0xc0));
    assert_eq!(hca.end_ports, [end(0xc5, 0, 0), end(0xc0, 12, 2)]);
    assert_eq!((router.kind, router.guid), (NodeKind::Router, 0xd0));
    let rates = cables(&topology).into_iter().map(|it| it.rsplit(' ').next().unwrap().to_owned());
    assert_eq!(Vec::from_iter(rates), ["4xFDR10", "12xQDR", "2xXDR"]);
}

#[test]
fn ibsims_dialect_has_defaults_options_and_counted_guids() {
    let topology = parse(
        "Switch 8 \"s 1\" # top of rack lid 3\n[1] \"a\"\n[2] \"b\" [2] w=1 e=3\n[3] \"c\"\n\
         Hca 2 \"a\"\n[1] \"s 1\"[1]\nextspeed=7\nHca 2 \"b\"\n[2] \"s 1\"[2] w=3\n\
         hcaguids=0x500\nhcaguids+0x10\nHca 1 \"c\"\n[1] \"s 1\"[3] e=0 s=3\nHca 1 \"d\"",
    );
    assert_eq!(cables(&topology), ["s 1/1 a/1 4xSDR", "s 1/2 b/2 1xEDR", "s 1/3 c/1 4xDDR"]);
    let guids: Vec<_> = topology.nodes.iter().map(|it| (it.guid, it.end_ports[0].guid)).collect();
    let hca = |guid| (guid, guid + 1);
    assert_eq!(guids, [(0x200000, 0x200000), hca(0x100000), hca(0x100003), hca(0x510), hca(0x512)]);
    let switch = &topology.nodes[0];
    assert_eq!((&*switch.description, switch.end_ports[0].lid), ("top of rack", 3));
    assert_eq!(topology.nodes[1].description, "a");
}

#[test]
fn a_made_up_guid_gives_way_to_a_written_one() {
    let nodes = parse("Ca 1 \"a\"\ncaguid=0x100000\nCa 1 \"b\"\ncaguid=0x100001\nCa 1 \"c\"").nodes;
    assert_eq!([nodes[1].guid, nodes[2].guid], [0x100000, 0x100001]);
    let mut all: Vec<_> = nodes.iter().flat_map(|it| [it.guid, it.end_ports[0].guid]).collect();
    all.sort();
    all.dedup();
    assert_eq!(all.len(), 6);
}

#[test]
fn modules_repeat_an_included_file_and_aliases_name_their_ports() {
    let rack = "Switch 4 \"sw\"\n[1] \"h\"\n@[4] \"up\"\nHca 1 \"h\"\n[1] \"sw\"";
    let text = "Switch 2 \"top\"\n[1] \"a@up\"\nmodule=\"a\"\ninclude \"rack\"\n\
                module=\"b\"\ninclude \"rack\"\nHca 1 \"x\"\n[1] \"@up\"\ndo Unlink \"top\"\nhello";
    let Parsed { topology, warnings, .. } = parse_with(text, &[("rack", rack)]).unwrap();
    let expected = ["top/1 a#sw/4", "a#sw/1 a#h/1", "b#sw/1 b#h/1", "b#sw/4 b#x/1"];
    assert_eq!(cables(&topology), expected.map(|it| format!("{it} 4xSDR")));
    let expected = [
        "t:9: `do Unlink \"top\"` is ignored: of ibsim's commands only Error and PerformanceSet are run",
        "t:10: `hello` is ignored: it is no line of a topology",
    ];
    assert_eq!(Vec::from_iter(warnings.iter().map(Remark::to_string)), expected);
}

#[test]
fn a_rate_needs_no_comment_sign() {
    let topology = parse("Switch 4 \"s\"\n[1] \"a\"[1] 4xDDR\nHca 1 \"a\"\n[1] \"s\"[1] 4XQDR # x");
    assert_eq!(cables(&topology), ["s/1 a/1 4xDDR"]);
}

const PORTS_REPORT: &str = "\
SW     2  4 0x0000000000000200 4x SDR                                    'Bob's switch'
SW     2  2 0x0000000000000200 4x FDR10 - CA     3  2 0x0000000000000102 ( 'Bob's switch' - 'a HCA-1' )
CA     1  1 0x0000000000000101 1x EDR - SW     2  1 0x0000000000000200 ( 'a HCA-1' - 'Bob's switch' )
SW     2  1 0x0000000000000200 1x EDR - CA     1  1 0x0000000000000101 ( 'Bob's switch' - 'a HCA-1' )
CA 65535  1 0x0000000000000103 ?? ??? - SW     2  3 0x0000000000000200 ( 'a HCA-1' - 'Bob's switch' )
";

#[test]
fn a_ports_report_gives_its_nodes_and_cables() {
    let topology = parse(PORTS_REPORT);
    let nodes = topology.nodes.iter().map(|node| {
        let ends: Vec<_> = node.end_ports.iter().map(|end| (end.guid, end.lid)).collect();
        (node.kind, &*node.description, node.ports, ends)
    });
    let expected = [
        (NodeKind::Switch, "Bob's switch", 4, vec![(0x200, 2)]),
        (NodeKind::Hca, "a HCA-1", 2, vec![(0x101, 1), (0x102, 3)]),
        (NodeKind::Hca, "a HCA-1", 1, vec![(0x103, 0)]),
    ];
    assert_eq!(nodes.collect::<Vec<_>>(), expected);
    let cables = cables(&topology).join(", ").replace("0000000000000", "");
    assert_eq!(cables, "S-200/1 H-100/1 1xEDR, S-200/2 H-100/2 4xFDR10, S-200/3 H-102/1 4xSDR");
    // The third node's own GUID would be that of the second's port.
    let guids: Vec<_> = topology.nodes.iter().map(|node| node.guid).collect();
    assert_eq!(guids, [0x200, 0x100, 0x0200_00ff_0000_0001]);
    let saved = format!("\u{feff}# cluster\n\n{}", PORTS_REPORT.replace("SW ", "sw\t"));
    assert_eq!(parse(saved.replace('\n', "\r\n")), topology);
}

#[test]
fn a_switchs_line_of_a_ports_report_is_ignored_beside_the_usual_form() {
    let line = PORTS_REPORT.lines().next().unwrap();
    let Parsed { topology, warnings, .. } =
        parse_with(format!("{line}\n{TWO_SPINE}"), &[]).unwrap();
    assert_eq!((topology, warnings.len()), (parse(TWO_SPINE), 1));
}

#[test]
fn do_lines_inject_faults_into_the_nodes_above_them() {
    let text = "do Error \"m#s\" 1\nmodule=\"m\"\nSwitch 4 \"s\"\n@[3] \"up\"\nHca 1 \"h\"\n[1] \"@up\"\n\
                do Error \"@up\" 0\ndo Error \"h\" 0\ndo Error \"h\"[0] 5";
    let Parsed { faults, warnings, .. } = parse_with(text, &[]).unwrap();
    let cleared = |port| NodeFault::PortLoss { port, loss: None };
    assert_eq!(faults, [(NodeId(0), cleared(Some(3))), (NodeId(1), cleared(None))]);
    assert_eq!(Vec::from_iter(warnings.iter().map(|it| it.line)), [Some(1), Some(9)]);
}
