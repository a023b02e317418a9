use etmdb_core::Address;

use super::*;
use crate::{PacketLister, Protocol};

const OURS: u32 = 7;
const THEIRS: u32 = 0x0bad_0bad;
const CONFIG: Config =
    Config { trcconfigr: Config::CID, trcidr0: 1 << 29, trcidr1: 0, trcidr2: 0x488, trcidr8: 0, trcdevarch: 0 };

const ATOM: &[u8] = &[0xf7];
const CALL: &[u8] = &[0x06, 0x05];
const ON: &[u8] = &[TRACE_ON];

fn sync() -> Vec<u8> {
    [&ASYNC[..], &PLAIN_TRACE_INFO].concat()
}

fn long(at: u64) -> Vec<u8> {
    address(ADDRESS, Location { address: Address(at), thumb: false })
}

fn context(thread: u32) -> Vec<u8> {
    [&[0x81, 0xb0][..], &thread.to_le_bytes()].concat()
}

/// Returns a stay that runs one branch at `at`, and makes a system call at the time `time`, which is below 128.
fn stay(thread: u32, at: u64, time: u8) -> Vec<u8> {
    [ON, &context(thread), &long(at), ATOM, CALL, &long(at + 8), &[0x02, time]].concat()
}

/// Returns the packets of the excerpt, but for the A-sync and Trace Info that say nothing.
fn kept(parts: &[&[u8]]) -> Vec<String> {
    let excerpt = Excerpt::of(&parts.concat(), CONFIG, &|thread| thread.0 == OURS);
    let mut packets = Vec::new();
    PacketLister::new(Protocol::Etm4(CONFIG)).feed(&excerpt.bytes, &mut |_, packet| packets.push(packet.to_string()));
    packets.retain(|packet| packet != "a-sync" && packet != "trace-info");
    packets.iter().map(|packet| packet.replace(" AArch64 EL0 non-secure", "")).collect()
}

fn listed_stay(at: u64, time: u8) -> Vec<String> {
    let (start, end) = (format!("address {at:#x}"), format!("address {:#x}", at + 8));
    let time = format!("timestamp {time:#x}");
    ["trace-on", "context thread 7", &start, "atoms E", "exception 2", &end, &time].map(String::from).into()
}

#[test]
fn only_timestamps_remain_of_other_threads() {
    let (theirs, later) = (stay(THEIRS, 0x9000, 2), stay(THEIRS, 0x9000, 3));
    let packets =
        kept(&[&sync(), &stay(OURS, 0x1000, 1), &theirs, &later, &stay(OURS, 0x2000, 4), &stay(THEIRS, 0, 5)]);
    let times = |times: &[u8]| times.iter().map(|time| format!("timestamp {time:#x}")).collect();
    assert_eq!(packets, [listed_stay(0x1000, 1), times(&[2, 3]), listed_stay(0x2000, 4), times(&[5])].concat());
}

#[test]
fn what_was_compressed_against_other_threads_keeps_its_value() {
    let theirs = [ON, &context(THEIRS), &long(0xaaaa_0000_1000), ATOM, CALL, &long(0xbbbb_0000_2000)].concat();
    let third_newest = [0x92];
    let ours = [ON, &context(OURS), &[0x95, 0x04], ATOM, &third_newest, &[0x02, 0x05]].concat();
    assert_eq!(
        kept(&[&sync(), &theirs, &timestamp(0x1_0000, None), &ours]),
        [
            "timestamp 0x10000",
            "trace-on",
            "context thread 7",
            "address 0xbbbb00002010",
            "atoms E",
            "address 0xaaaa00001000",
            "timestamp 0x10005"
        ]
    );
}

#[test]
fn an_address_before_its_context_goes_with_that_context() {
    let stay = |thread, at| [ON, &long(at), &context(thread), ATOM, CALL, &long(at + 8), &[0x02, 1]].concat();
    let packets = kept(&[&sync(), &stay(THEIRS, 0x9000), &stay(OURS, 0x1000), &stay(THEIRS, 0x9000)]);
    assert_eq!(packets[1..packets.len() - 1], listed_stay(0x1000, 1));
}

#[test]
fn an_overflow_in_another_thread_is_kept_between_its_times() {
    let after = [&sync()[..], &stay(THEIRS, 0x9000, 9)].concat();
    let packets = kept(&[&sync(), &stay(THEIRS, 0x9000, 1), &OVERFLOW, &after]);
    assert_eq!(packets, ["timestamp 0x1", "overflow", "timestamp 0x9"]);
}

#[test]
fn a_stream_is_read_from_its_first_synchronisation_point() {
    let stream = [&stay(OURS, 0x1000, 1)[..], &sync(), &stay(THEIRS, 0x9000, 2), &stay(THEIRS, 0x9000, 3)].concat();
    let excerpt = Excerpt::of(&stream, CONFIG, &|thread| thread.0 == OURS);
    assert_eq!((excerpt.bytes, excerpt.times, excerpt.has_thread), (Vec::new(), Some(2..=3), false));
}

#[test]
fn a_tracer_that_starts_again_without_context_ids_is_not_taken_for_the_last_thread() {
    let nameless = [&sync()[..], ON, &[0x81, 0x30], &long(0x9000), ATOM].concat();
    let stream = [&sync()[..], &stay(OURS, 0x1000, 1), &nameless].concat();
    assert!(Excerpt::of(&stream, CONFIG, &|thread| thread.0 == OURS).lacks_context_ids);
    assert_eq!(kept(&[&stream]), listed_stay(0x1000, 1));
}

#[test]
fn a_long_stay_is_copied_byte_for_byte() {
    let branches = [0xf7, 0xdb, 0x95, 0x21, 0xfe, 0x91].repeat(500);
    let stream = [&sync()[..], ON, &context(OURS), &long(0x1000), &branches, CALL, &[0x90], &stay(THEIRS, 0, 1)];
    let excerpt = Excerpt::of(&stream.concat(), CONFIG, &|thread| thread.0 == OURS);
    assert!(excerpt.bytes.ends_with(&[&branches[12..], CALL, &[0x90], &time_mark(1)].concat()));
}
