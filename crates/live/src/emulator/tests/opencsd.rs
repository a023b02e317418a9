//! What OpenCSD makes of a chunk.

use std::fs;
use std::process::Command;

use etmdb_core::Address;
use etmdb_decode::isa::Isa;
use etmdb_decode::{Chunk, Context, Protocol};
use etmdb_image::Content;
use tempfile::TempDir;

/// Writes the chunk as a snapshot directory, and returns the instructions that `trc_pkt_lister` finds in it.
pub fn instructions(chunk: &Chunk) -> Vec<Address> {
    let directory = TempDir::new().unwrap();
    let write = |name: &str, bytes: &[u8]| fs::write(directory.path().join(name), bytes).unwrap();
    let tracer = chunk.tracers[0];
    let Protocol::Etm4(config) = tracer.protocol else { panic!("the model is of ETMv4") };

    let mut core = String::from("[device]\nname=core\nclass=core\ntype=Cortex-A53\n");
    for (index, mapping) in chunk.code.space(tracer.id, &Context::default()).mappings().iter().enumerate() {
        let Content::Bytes(bytes) = &mapping.content else { panic!("the emulator knows all of its code") };
        write(&format!("{index}.bin"), bytes);
        core += &format!("[dump{index}]\nfile={index}.bin\naddress={}\n", mapping.range.start);
    }
    let mut etm = String::from("[device]\nname=etm\nclass=trace_source\ntype=ETM4\n[regs]\n");
    for (name, value) in [
        ("TRCTRACEIDR", tracer.id.0.into()),
        ("TRCCONFIGR", config.trcconfigr),
        ("TRCIDR0", config.trcidr0),
        ("TRCIDR1", config.trcidr1),
        ("TRCIDR2", config.trcidr2),
        ("TRCIDR8", config.trcidr8),
    ] {
        etm += &format!("{name}={value:#x}\n");
    }
    write("core.ini", core.as_bytes());
    write("etm.ini", etm.as_bytes());
    write("trace.bin", &chunk.bytes);
    write(
        "trace.ini",
        b"[trace_buffers]\nbuffers=buffer\n[buffer]\nname=sink\nfile=trace.bin\nformat=coresight\n\
          [source_buffers]\netm=sink\n[core_trace_sources]\ncore=etm\n",
    );
    write(
        "snapshot.ini",
        b"[snapshot]\nversion=1.0\n[device_list]\ndevice0=core.ini\ndevice1=etm.ini\n[trace]\nmetadata=trace.ini\n",
    );

    let arguments = ["120", "trc_pkt_lister", "-ss_dir", ".", "-decode_only", "-logstdout"];
    let output = Command::new("timeout").args(arguments).current_dir(&directory).output().unwrap();
    let listing = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && listing.contains("OCSD_GEN_TRC_ELEM_EO_TRACE"), "{listing}");
    let complaint = listing.lines().find(|line| line.contains("OCSD_ERR") || line.contains("ADDR_NACC"));
    assert_eq!(complaint, None);

    let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap();
    let code = chunk.code.space(tracer.id, &Context::default());
    let addresses = |line: &str| {
        let (start, end) = line.split_once("exec range=")?.1.split_once(']')?.0.split_once(":[")?;
        let (isa, code, end) = (if line.contains("ISA=T32") { Isa::T32 } else { Isa::A64 }, &code, Address(hex(end)));
        let all = std::iter::successors(Some(Address(hex(start))), move |&address| Some(isa.next(code, address)));
        Some(all.take_while(move |&address| address < end))
    };
    listing.lines().filter_map(addresses).flatten().collect()
}
