//! What a replay gives GDB of the files that its input names.

use std::fs;

use super::model::{AT, Board, CODE, CONTEXT_IDS, PerfData};
use crate::harness::Server;
use crate::support::remote::{Remote, hex};

#[test]
fn a_file_that_is_named_as_code_but_is_no_arm_image_is_not_served() {
    let board = Board::new();
    let (secret, file) = (board.path("secret"), board.path("perf.data"));
    fs::write(&secret, "secret".repeat(2000)).unwrap();
    let image = board.path("a.so");
    let names = [image.to_str().unwrap(), secret.to_str().unwrap(), "/proc/self/environ", "/proc/self/cmdline"];
    let mut data = PerfData::new(CONTEXT_IDS);
    let places = (0..).map(|index| AT + index * 0x10_0000);
    for (name, at) in names.iter().zip(places.clone()) {
        data.mmap(100, at - CODE, 5, name, &[]);
    }
    for at in places.clone().take(names.len()) {
        data.slice(100, 0, at..at + 8);
    }
    data.write(&file);

    let server = Server::replay(&file);
    let mut remote = Remote::connect(server.port);
    assert_eq!(remote.ask("Hg0"), "OK");
    for (name, at) in names.into_iter().zip(places) {
        let replies = [remote.ask(&format!("vFile:open:{},0,0", hex(name))), remote.ask(&format!("m{at:x},4"))];
        assert_eq!(replies, if at == AT { ["F03", "1f2003d5"] } else { ["F-1,02", "E79"] }, "{name}");
    }
}
