//! What each kind of sink can hold, and how its driver wants the AUX area mapped.

use std::path::Path;

use super::sink_kind::SinkKind;
use super::sysfs::read_hex;

/// The MIDR_EL1 values, without variant and revision, of the cores with TRBE errata 2119858 and 2139208: Cortex-A710,
/// Cortex-X2, Neoverse N2 and Azure Cobalt 100.
const CORES_WITH_TRBE_ERRATA: [u64; 4] = [0x410f_d470, 0x410f_d480, 0x410f_d490, 0x6d0f_d490];
const IMPLEMENTER_AND_PART: u64 = 0xff0f_fff0;

/// Returns whether the sink's driver fails on an AUX area in overwrite mode, so that we must empty the area ourselves.
///
/// The SMB's driver copies only as much as the area has free, which in that mode is nothing. The workaround for the
/// TRBE errata refuses to start off a page boundary, and in that mode the driver does not move to one.
pub fn needs_draining(root: &Path, name: &str) -> bool {
    match SinkKind::of(name) {
        SinkKind::UltraSoc => true,
        SinkKind::Trbe => {
            let cpu = name.trim_start_matches("trbe");
            let midr = read_hex(&root.join(format!("sys/devices/system/cpu/cpu{cpu}/regs/identification/midr_el1")));
            midr.is_some_and(|midr| CORES_WITH_TRBE_ERRATA.contains(&(midr & IMPLEMENTER_AND_PART)))
        }
        _ => false,
    }
}

/// Returns how many bytes the sink holds before it wraps. For an ETR, that is the buffer it was last started with.
pub fn capacity(name: &str) -> Option<u64> {
    let register = |file| read_hex(&Path::new("/sys/bus/coresight/devices").join(name).join("mgmt").join(file));
    let words = register("rsz").or_else(|| register("rdp"));
    words.map(|words| 4 * words).or_else(|| register("buf_size")).filter(|&bytes| bytes > 0)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn an_smb_and_the_trbe_of_a_core_with_the_errata_need_draining() {
        let root = tempfile::TempDir::new().unwrap();
        // A Cortex-A510, a Cortex-A710 r2p1, a Cortex-X2 r2p0, a Neoverse N2 r0p3, a Cobalt 100 and a Neoverse V2.
        let cores = [0x411f_d461, 0x412f_d471, 0x412f_d480, 0x410f_d493, 0x6d0f_d490, 0x410f_d4f0];
        for (cpu, midr) in cores.iter().enumerate() {
            let directory = root.path().join(format!("sys/devices/system/cpu/cpu{cpu}/regs/identification"));
            fs::create_dir_all(&directory).unwrap();
            fs::write(directory.join("midr_el1"), format!("{midr:#018x}\n")).unwrap();
        }
        let sinks = ["trbe0", "trbe1", "trbe2", "trbe3", "trbe4", "trbe5", "ultra_smb0", "tmc_etr0", "tmc_etf1"];
        let drained: Vec<_> = sinks.into_iter().filter(|sink| needs_draining(root.path(), sink)).collect();
        assert_eq!(drained, ["trbe1", "trbe2", "trbe3", "trbe4", "ultra_smb0"]);
    }
}
