//! Which users of a machine may connect to a server on its loopback. The guest is where a test can be several.

use crate::bench::Bench;
use crate::support::assert_in_order;

/// Starts a replay on loopback as root, and returns its answer to each user's first packet, and its own output.
fn answers(bench: &Bench, variables: &str, options: &str) -> ([String; 3], String) {
    let server = bench.start(&format!("{variables} exec etmdb replay --listen 127.0.0.1:4711 {options} users.etmdb"));
    server.wait_for_output("Listening on");
    let answers =
        ["ann", "bob", "root"].map(|user| bench.succeed(&format!("su {user} -c 'nc 127.0.0.1 4711 -e ./ask'")));
    bench.succeed(&format!("kill {}", server.pid()));
    assert_eq!(server.wait(), 0);
    (answers, server.output())
}

#[test]
fn a_server_admits_root_the_user_behind_sudo_and_those_that_it_is_told_to() {
    let bench = Bench::take();
    bench.succeed(r"printf '%s::%s:0::/tmp:/bin/sh\n' root 0 ann 1000 bob 1001 >/etc/passwd");
    bench.succeed(r##"printf '%s\n' '#!/bin/sh' 'printf "\$?#3f"; read -d "#" reply; echo "$reply" >&2' >ask"##);
    bench.succeed("chmod 755 ask && etmdb record -o users.etmdb ./journey");

    for (variables, options, admitted) in [
        ("", "", [false, false, true]),
        ("SUDO_UID=1000", "", [true, false, true]),
        ("", "--allow-user bob", [false, true, true]),
        ("", "--allow-user 1000 --allow-user bob", [true, true, true]),
    ] {
        let (answers, log) = answers(&bench, variables, options);
        for ((uid, answer), is_admitted) in [1000, 1001, 0].iter().zip(answers).zip(admitted) {
            let advice = format!("start it with --allow-user {uid}");
            assert_in_order(&answer, &[if is_admitted { "$T05" } else { &advice }]);
            assert_eq!(log.contains(&advice), !is_admitted, "{log}");
        }
    }
}
