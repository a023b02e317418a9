//! Why sysfs shows no tracer or no sink, and what to do about it. Each `root` holds `sys`, `proc` and `dev`.

use std::fs::OpenOptions;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::sysfs::read_text;

const KPTI_CURE: &str = "On CPUs that Meltdown does not affect, boot with kpti=off";

/// Returns the advice for a machine that shows no tracer.
pub fn of_tracers(root: &Path) -> &'static str {
    if has_driver(root, "coresight-etm4x") || has_driver(root, "coresight-etm3x") {
        "Their driver is loaded, so the device tree or ACPI leaves them out or disables them, or they did not answer: \
         see `dmesg | grep -i coresight`"
    } else {
        "Load coresight-etm4x (coresight-etm3x on Armv7), or enable CONFIG_CORESIGHT_SOURCE_ETM4X (ETM3X)"
    }
}

/// Returns the advice for a machine that shows no sink.
pub fn of_sinks(root: &Path) -> &'static str {
    if has_driver(root, "coresight-tmc") {
        "coresight-tmc is loaded, and has found no ETR or ETF. Check that the device tree or ACPI describes and enables \
         one, or load coresight-etb10 for an ETB"
    } else {
        "Load coresight-tmc, or coresight-etb10 for an ETB"
    }
}

/// Returns the advice for a machine that shows ETE tracers and no TRBE.
pub fn of_trbe(root: &Path) -> String {
    if has_kpti(root) {
        format!("The kernel uses no TRBE while page table isolation (KPTI) is on, as it is here. {KPTI_CURE}")
    } else if has_driver(root, "arm_trbe") {
        format!(
            "coresight-trbe is loaded, and has taken no TRBE: as root, `dmesg | grep -i trbe` may say why. It takes none \
             that the firmware keeps or does not describe, and none under page table isolation (KPTI). {KPTI_CURE}"
        )
    } else {
        "Load coresight-trbe for a TRBE, or coresight-tmc for an ETR or ETF".into()
    }
}

fn has_driver(root: &Path, name: &str) -> bool {
    ["amba", "platform"].iter().any(|bus| root.join(format!("sys/bus/{bus}/drivers/{name}")).exists())
}

/// Returns whether KPTI is known to be on. Where only KASLR calls for it, nothing but the kernel's log says so.
fn has_kpti(root: &Path) -> bool {
    let text = |file| read_text(&root.join(file)).unwrap_or_default();
    let is_asked_for = text("proc/cmdline").split(' ').any(|word| ["kpti=1", "kpti=on", "kpti=y"].contains(&word));
    let is_logged = || {
        let Ok(log) = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(root.join("dev/kmsg")) else {
            return false;
        };
        let signs = ["detected: Kernel page table isolation", "if kernel gets unmapped at EL0"];
        BufReader::new(log).lines().map_while(Result::ok).any(|line| signs.iter().any(|sign| line.contains(sign)))
    };
    is_asked_for || text("sys/devices/system/cpu/vulnerabilities/meltdown").contains("PTI") || is_logged()
}
