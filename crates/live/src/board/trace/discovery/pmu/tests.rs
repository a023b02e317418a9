//! Discovery, against the layouts that the drivers of several kernels give sysfs.

use std::fs;
use std::os::unix::fs::symlink;

use tempfile::TempDir;

use super::*;

/// The files of `format/`, by the first kernel that has them as listed.
const FORMATS: [((u32, u32), &str, &str); 9] = [
    ((4, 19), "cycacc", "config:12"),
    ((4, 19), "timestamp", "config:28"),
    ((4, 19), "retstack", "config:29"),
    ((5, 2), "sinkid", "config2:0-31"),
    ((5, 2), "contextid", "config:14"),
    ((5, 15), "contextid1", "config:14"),
    ((5, 15), "contextid2", "config:15"),
    ((5, 15), "configid", "config2:32-63"),
    ((7, 0), "timestamp", "config:4-7"),
];

/// The root directory of a machine.
pub struct Machine(TempDir);

impl Machine {
    /// Returns one with a Cortex-A53's ETMv4 on each CPU. The hashes of its sinks count from 1.
    pub fn new(kernel: (u32, u32), cpus: u32, sinks: &[&str]) -> Self {
        let machine = Self(TempDir::new().unwrap());
        machine.write("sys/devices/system/cpu/online", &format!("0-{}", cpus - 1));
        machine.set("type", "8");
        for (_, name, bits) in FORMATS.iter().filter(|(since, ..)| *since <= kernel) {
            machine.set(&format!("format/{name}"), bits);
        }
        if kernel >= (5, 2) {
            for (hash, sink) in (1..).zip(sinks) {
                machine.set(&format!("sinks/{sink}"), &format!("{hash:#x}"));
            }
        }
        let registers = [(0, 0x2800_0ea1), (1, 0x4100_f403), (2, 0x488), (4, 0x1117_0004), (5, 0x28c7_081e), (8, 0)];
        for cpu in 0..cpus {
            for (number, value) in registers {
                machine.set(&format!("cpu{cpu}/trcidr/trcidr{number}"), &format!("{value:#x}"));
            }
        }
        machine
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn pmu(&self) -> Pmu {
        Pmu::read(self.path()).unwrap()
    }

    /// Connects the output of a tracer, such as `cpu0`, or of another device, to a device.
    pub fn link(&self, from: &str, to: &str) {
        let device = |name: &str| self.path().join(DIRECTORY).join(name);
        fs::create_dir_all(device(to)).unwrap();
        fs::create_dir_all(device(from).join("connections")).unwrap();
        symlink(device(to), device(from).join("connections/out:0")).unwrap();
    }

    fn refusal(&self) -> String {
        Pmu::read(self.path()).unwrap_err().to_string()
    }

    fn write(&self, name: &str, text: &str) {
        let file = self.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, format!("{text}\n")).unwrap();
    }

    /// Writes a file of the PMU.
    fn set(&self, name: &str, text: &str) {
        self.write(&format!("{DIRECTORY}/{name}"), text);
    }
}

/// CPU 0 has an ETMv4, 1 is offline, 2 has an ETE and 3 has no tracer.
pub fn sysfs() -> Machine {
    let machine = Machine(TempDir::new().unwrap());
    machine.write("sys/devices/system/cpu/online", "0,2-3");
    for (name, text) in [
        ("type", "95"),
        ("format/sinkid", "config2:0-31"),
        ("format/contextid2", "config:15"),
        ("format/timestamp", "config:4-7"),
        ("format/cc_threshold", "config3:0-11"),
        ("sinks/tmc_etr0", "0x00000000a6509eae"),
        ("sinks/tmc_etf0", "0x1234"),
        ("cpu2/mgmt/trcdevarch", "0x47705a13"),
    ] {
        machine.set(name, text);
    }
    for cpu in 0..3 {
        for number in [0, 1, 2, 8] {
            machine.set(&format!("cpu{cpu}/trcidr/trcidr{number}"), &format!("0x{cpu}{number}"));
        }
    }
    machine
}

fn first_cpu() -> Cpus {
    Cpus([0].into())
}

#[test]
fn each_online_tracer_has_its_own_registers() {
    let pmu = Pmu::read(sysfs().path()).unwrap();
    let tracers: Vec<_> = pmu.tracers.iter().map(|(&cpu, t)| (cpu, t.name(), t.registers()[4])).collect();
    assert_eq!(tracers, [(0, "ETMv4", ("TRCIDR8", 0x08)), (2, "ETE", ("TRCIDR8", 0x28))]);
    assert_eq!((pmu.type_number, pmu.sinks["tmc_etr0"]), (95, 0xa650_9eae));
}

#[test]
fn armv7_tracers_have_timestamps_but_no_context_ids() {
    let sysfs = sysfs();
    for (cpu, etmidr) in [(0, "0x410cf250"), (2, "0x411cf312")] {
        let directory = sysfs.path().join(format!("{DIRECTORY}/cpu{cpu}/mgmt"));
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join("etmidr"), etmidr).unwrap();
        fs::write(directory.join("etmccer"), "0x344008f2").unwrap();
    }
    let (pmu, mut words) = (Pmu::read(sysfs.path()).unwrap(), ConfigWords::default());
    assert!(
        pmu.enable_thread_ids(&mut words, &"0,2".parse().unwrap()).unwrap_err().to_string().contains("no context IDs")
    );
    assert_eq!(words, [0; 3]);
    pmu.enable_timestamps(&mut words, &"0,2".parse().unwrap()).unwrap();
    let tracers = pmu.tracers.values().map(|&tracer| (tracer.name(), pmu.configure(tracer, &words).registers()[0]));
    assert_eq!(Vec::from_iter(tracers), [("ETMv3", ("ETMCR", 1 << 28)), ("PTM", ("ETMCR", 1 << 28))]);
}

#[test]
fn options_go_where_sysfs_says_and_decide_trcconfigr() {
    let pmu = Pmu::read(sysfs().path()).unwrap();
    let mut words = ConfigWords::default();
    for (option, value) in [("sinkid", 0xa650_9eae), ("timestamp", 15), ("contextid2", 1)] {
        pmu.set(&mut words, option, value).unwrap();
    }
    assert_eq!(words, [0x80f0, 0, 0xa650_9eae]);
    assert_eq!(pmu.trcconfigr(&words), 0x8880);
}

#[test]
fn a_machine_that_cannot_trace_says_what_it_lacks() {
    let sysfs = sysfs();
    for (removed, advice) in
        [(&["sinks"][..], "coresight-trbe"), (&["cpu0", "cpu2"], "coresight-etm4x"), (&[""], "no cs_etm")]
    {
        for name in removed {
            fs::remove_dir_all(sysfs.path().join(DIRECTORY).join(name)).unwrap();
        }
        let message = Pmu::read(sysfs.path()).unwrap_err().to_string();
        assert!(message.contains(advice), "{message}");
    }
}

#[test]
fn a_driver_that_is_loaded_is_not_blamed_on_its_module() {
    let machine = Machine::new((6, 12), 1, &[]);
    assert!(machine.refusal().ends_with("no CoreSight sink. Load coresight-tmc, or coresight-etb10 for an ETB"));
    machine.write("sys/bus/amba/drivers/coresight-tmc/bind", "");
    assert!(machine.refusal().contains("coresight-tmc is loaded, and has found no ETR or ETF"));

    fs::remove_dir_all(machine.path().join(DIRECTORY).join("cpu0")).unwrap();
    machine.write("sys/bus/amba/drivers/coresight-etm3x/bind", "");
    assert!(machine.refusal().contains("Their driver is loaded, so the device tree or ACPI leaves them out"));
}

#[test]
fn linux_4_19_is_refused_as_too_old() {
    assert_eq!(
        Machine::new((4, 19), 2, &["20010000.etf"]).refusal(),
        "this machine cannot trace: its kernel is too old to be told which sink to use. etmdb needs the CoreSight \
         drivers of Linux 5.4 or later"
    );
}

#[test]
fn each_kernel_gives_context_ids_and_timestamps_by_its_own_bits() {
    let old = 1 << 14 | 1 << 28;
    for (kernel, config) in [((5, 4), old), ((5, 10), old), ((5, 15), old), ((7, 3), 1 << 14 | 11 << 4)] {
        let (pmu, mut words) = (Machine::new(kernel, 1, &["tmc_etr0"]).pmu(), ConfigWords::default());
        assert_eq!(pmu.enable_thread_ids(&mut words, &first_cpu()), Ok(()), "{kernel:?}");
        assert_eq!((words[0], pmu.trcconfigr(&words)), (config, 0x840), "{kernel:?}");
        assert_eq!(pmu.has_one_context_id(), kernel < (5, 15));
    }
}

#[test]
fn a_tracer_with_no_counter_has_timestamps_only_where_the_kernel_can_do_without() {
    let config = |kernel| {
        let (machine, mut words) = (Machine::new(kernel, 1, &["tmc_etr0"]), ConfigWords::default());
        machine.set("cpu0/trcidr/trcidr5", "0x8c7081e");
        machine.pmu().enable_timestamps(&mut words, &first_cpu()).map(|()| words[0])
    };
    assert_eq!(config((7, 3)), Ok(15 << 4));
    assert_eq!(config((6, 12)), Err(Limitation::TracerLacksCounter));
}

#[test]
fn armv7_tracers_keep_the_settings_that_their_driver_does_not_clear() {
    let machine = Machine::new((7, 3), 1, &["tmc_etf0"]);
    // Cycle counts, context IDs of four bytes, and the bits of a tracer that is off.
    for (name, value) in [("etmidr", "0x410cf250"), ("etmccer", "0x344008f2"), ("etmcr", "0xdc01")] {
        machine.set(&format!("cpu0/mgmt/{name}"), value);
    }
    let (pmu, mut words) = (machine.pmu(), ConfigWords::default());
    pmu.enable_timestamps(&mut words, &first_cpu()).unwrap();
    assert_eq!(words[0], 1 << 4);
    assert_eq!(pmu.configure(pmu.tracers[&0], &words).registers()[0], ("ETMCR", 1 << 28 | 0xc000));
}

#[test]
fn each_sign_of_kpti_explains_why_there_is_no_trbe() {
    let with_ete = |sinks| {
        let machine = Machine::new((6, 12), 1, sinks);
        machine.set("cpu0/mgmt/trcdevarch", "0x47705a13");
        machine.write("sys/bus/platform/drivers/arm_trbe/bind", "");
        machine
    };
    assert!(with_ete(&[]).refusal().contains("coresight-trbe is loaded, and has taken no TRBE"));
    assert_eq!(with_ete(&["trbe0"]).pmu().why_no_trbe(), None);
    for (file, text) in [
        ("proc/cmdline", "quiet kpti=1"),
        ("sys/devices/system/cpu/vulnerabilities/meltdown", "Mitigation: PTI"),
        ("dev/kmsg", "6,41,0,-;CPU features: detected: Kernel page table isolation (KPTI)"),
    ] {
        let (alone, with_etr) = (with_ete(&[]), with_ete(&["tmc_etr0"]));
        alone.write(file, text);
        with_etr.write(file, text);
        let unknown = with_etr.pmu().select_sink(&mut ConfigWords::default(), "trbe0").unwrap_err().to_string();
        for message in [alone.refusal(), unknown] {
            assert!(message.contains("(KPTI) is on, as it is here") && message.ends_with("kpti=off"), "{message}");
        }
    }
}

#[test]
fn trcauthstatus_says_whether_the_firmware_forbids_tracing() {
    let machine = Machine::new((6, 12), 3, &["tmc_etr0"]);
    machine.set("cpu0/mgmt/trcauthstatus", "0xcc");
    machine.set("cpu1/mgmt/trcauthstatus", "0x88");
    assert_eq!([0, 1, 2].map(|cpu| machine.pmu().is_forbidden(cpu)), [false, true, false]);
}
