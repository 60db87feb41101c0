//! Reading `ibnetdiscover`'s two formats.

use super::*;

const PORTS: &str = "DR path slid 0; dlid 0; 0,1 -> new Switch {00000000000000a1} portnum 0 lid 0-0 \"\"
CA     7  1 0x0000000000000001 4x NDR - SW     2  1 0x00000000000000A1 ( 'n1 HCA-1' - 'Joe's leaf - left' )
SW     2  2 0x00000000000000a1 4x NDR - CA     8  1 0x0000000000000002 ( 'Joe's leaf - left' - 'n2 HCA-1' )
SW     2  3 0x00000000000000a1 4x NDR - CA     9  1 0x0000000000000003 ( 'Joe's leaf - left' - 'localhost HCA-1' )
SW     2  4 0x00000000000000a1 4x NDR - RT    10  1 0x0000000000000004 ( 'Joe's leaf - left' - 'router one' )
SW     2  5 0x00000000000000a1 4x ???                                    'Joe's leaf - left'
SW     2  9 0x00000000000000a1 4x FDR10 - SW     3  1 0x00000000000000b1 ( 'Joe's leaf - left' - '' )
";

#[tokio::test]
async fn the_port_format_is_read() {
    for text in [PORTS.to_owned(), PORTS.replace(' ', "\t"), PORTS.to_lowercase()] {
        assert_eq!(places_in(text, json!({}), "").await.unwrap(), "n[1-2]:00000000000000a1/00000000000000b1");
    }
}

#[tokio::test]
async fn a_dump_is_read_however_it_was_saved() {
    let text = dump(SITE);
    let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let noisy = [b"ibwarn: [77] mad_rpc: caf\xe9 timed out\n[Mon 10:00] start\n", text.as_bytes()].concat();
    let edited = [
        format!("\u{feff}{}", text.replace('\n', "\r\n")),
        text.replace('\t', "  ").replace('\n', " \n\n  "),
        text.replace("\n\n", "\n").replace("Switch", "SWITCH").replace("[2]\t", "[2][ext 5]\t"),
    ];
    for bytes in edited.map(String::into_bytes).into_iter().chain([utf16, noisy]) {
        assert_eq!(places_in(bytes, json!({}), "").await.unwrap(), SITE_TREE);
    }
}

#[tokio::test]
async fn nodes_are_matched_by_their_short_names_or_left_out() {
    let found = places_in(dump(SITE), json!({}), "N1,n4.example.org,cpu1").await;
    assert_eq!(found.unwrap(), "N1:a1/s1 n4.example.org:b1/s1");
}

#[tokio::test]
async fn a_useless_dump_says_why() {
    let text = dump(SITE);
    for (text, wanted, cause) in [
        ("sudo: a password is required", "", "fabric.txt: this is not the output of ibnetdiscover: it begins \"sudo:"),
        ("Ca\t1 \"H-01\"\t# \"n1 HCA-1\"\n", "", "the dump has no switch"),
        (&text.replace("mlx5_0", "ConnectX7 Mellanox Technologies"), "", "no card in the dump names its host"),
        (&text[..text.rfind("vendid").unwrap()], "", "cut short: it has no record of switch S-s2"),
        (&text[..text.find("H-n2").unwrap()], "", "line 8: \"[2]\\t\\\"\" is not a whole port line"),
        ("[1] \"H-01\"[1] # \"n1 HCA-1\"", "", "is not below a Switch or Ca line"),
        (&PORTS[..PORTS.find("'n1").unwrap()], "", "line 2:"),
        (&text, "tray1", "it has names such as n1, and they have names such as tray1"),
    ] {
        let error = places_in(text, json!({}), wanted).await.unwrap_err();
        assert!(error.status == 400 && error.message.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn wrong_parameters_are_named() {
    for (params, cause) in [
        (json!({"switchSelector": {"include": ["("]}}), "switchSelector: include: regex parse error"),
        (json!({"switchSelector": {"exclude": "^ib-"}}), "switchSelector leaves no switch with hosts"),
        (json!({"accelerator": {"source": "nvidia-smi"}}), "this provider takes none, not \"nvidia-smi\""),
    ] {
        let error = places_in(dump(SITE), params, "").await.unwrap_err();
        assert!(error.status == 400 && error.message.contains(cause), "{error}");
    }
}
