//! The search for routes, against models of what several kernels answer to a probe.

use etmdb_decode::TraceId;

use super::super::pmu::tests::Machine;
use super::*;

type Kernel = (u32, u32);

/// Searches on a kernel where `reaches` says which CPUs reach which sinks.
fn search(
    pmu: &Pmu,
    kernel: Kernel,
    named: Option<&str>,
    reaches: fn(u32, &str) -> bool,
) -> Result<Routes, TraceError> {
    let try_path = |sink: Option<&str>, cpu| {
        let default = by_preference(pmu).into_iter().find(|sink| kernel >= (5, 10) && reaches(cpu, sink));
        let Some(sink) = sink.or(default).filter(|sink| reaches(cpu, sink)) else { return Ok(None) };
        let mut records = vec![Record::ItraceStart { cpu }];
        if kernel >= (6, 3) {
            let sink = (kernel >= (6, 12)).then_some(pmu.sinks[sink]);
            records.push(Record::HardwareId { cpu, id: TraceId(1), sink });
        }
        records.push(if kernel >= (5, 4) { Record::Aux { cpu, positions: 0..64, flags: 2 } } else { Record::Lost });
        Ok(Some(records))
    };
    Routes::search(pmu, named, &try_path)
}

fn cpus(list: &str) -> Cpus {
    list.parse().unwrap()
}

#[test]
fn etmdb_names_the_best_sink_where_the_kernel_would_not_find_it() {
    for (kernel, sinks, named) in [
        ((5, 4), ["tmc_etf0", "tmc_etr0", "tpiu0"], Some("tmc_etr0")),
        ((5, 4), ["20010000.etf", "20070000.etr", "20030000.tpiu"], Some("20070000.etr")),
        ((5, 10), ["coresight-tmc-etf", "coresight-tmc-etr", "coresight-tpiu"], Some("coresight-tmc-etr")),
        ((5, 15), ["tmc_etf0", "tmc_etr0", "tpiu0"], None),
    ] {
        let pmu = Machine::new(kernel, 2, &sinks).pmu();
        let routes = search(&pmu, kernel, None, |_, sink| !sink.contains("tpiu")).unwrap();
        assert_eq!((routes.describe().as_str(), routes.cpus()), (sinks[1], cpus("0-1")));
        assert_eq!((routes.sink_to_name(), routes.is_uniform()), (named, true));
    }
}

#[test]
fn only_a_newer_kernel_lets_one_event_use_a_sink_for_each_cpu() {
    for (kernel, is_uniform) in [((5, 4), false), ((5, 10), false), ((5, 15), true)] {
        let pmu = Machine::new(kernel, 2, &["tmc_etr0", "tmc_etr1"]).pmu();
        let routes = search(&pmu, kernel, None, |cpu, sink| sink == format!("tmc_etr{cpu}")).unwrap();
        assert_eq!(routes.describe(), "tmc_etr0 for CPU 0, tmc_etr1 for CPU 1");
        assert_eq!(routes.is_uniform(), is_uniform, "{kernel:?}");
    }
}

#[test]
fn an_etb_is_known_by_each_of_its_names() {
    for (sink, is_etb) in [("etb0", true), ("20010000.etb", true), ("tmc_etb0", false)] {
        let pmu = Machine::new((5, 4), 2, &[sink]).pmu();
        assert_eq!(search(&pmu, (5, 4), None, |_, _| true).unwrap().shares_etb(), is_etb, "{sink}");
    }
}

#[test]
fn linux_5_2_is_refused_as_too_old() {
    let pmu = Machine::new((5, 2), 1, &["20070000.etr"]).pmu();
    let refusal = search(&pmu, (5, 2), None, |_, _| true).unwrap_err().to_string();
    assert!(refusal.contains("too old to say where the newest trace is"), "{refusal}");
}

#[test]
fn cpus_with_no_trace_id_are_refused_with_those_that_would_do() {
    let (pmu, all) = (Machine::new((6, 1), 128, &["tmc_etr0"]).pmu(), cpus("0-127"));
    let routes = |kernel| search(&pmu, kernel, None, |_, _| true).unwrap();
    assert_eq!(
        routes((6, 1)).refusal(&pmu, &all, None).to_string(),
        "nothing can be traced on CPUs 48-127 (this kernel has no trace ID for a CPU above 47). You can keep the \
         process to the others with cpus=0-47 (--cpus 0-47)"
    );
    for kernel in [(6, 8), (6, 12)] {
        assert_eq!(
            routes(kernel).refusal(&pmu, &all, None).to_string(),
            "nothing can be traced on CPUs 111-127 (this kernel has trace IDs for only 111 CPUs at a time). You can \
             keep the process to the others with cpus=0-110 (--cpus 0-110)"
        );
        assert_eq!(routes(kernel).traceable(&cpus("100-127")), cpus("100-127"));
    }
}

#[test]
fn trbes_are_short_of_trace_ids_only_where_there_is_one_pool() {
    let sinks: Vec<_> = (0..128).map(|cpu| format!("trbe{cpu}")).collect();
    let pmu = Machine::new((6, 1), 128, &Vec::from_iter(sinks.iter().map(String::as_str))).pmu();
    for (kernel, traceable) in [((6, 1), "0-127"), ((6, 8), "0-110"), ((6, 12), "0-127")] {
        let routes = search(&pmu, kernel, None, |cpu, sink| sink == format!("trbe{cpu}")).unwrap();
        assert_eq!(routes.traceable(&cpus("0-127")), cpus(traceable), "{kernel:?}");
    }
}

#[test]
fn a_path_that_sysfs_shows_is_not_said_to_be_missing() {
    let machine = Machine::new((7, 3), 2, &["tmc_etr0"]);
    machine.link("cpu0", "funnel0");
    machine.link("funnel0", "tmc_etr0");
    let pmu = machine.pmu();
    assert_eq!(
        search(&pmu, (7, 3), None, |_, _| false).unwrap().refusal(&pmu, &cpus("0-1"), None).to_string(),
        "nothing can be traced on CPU 0 (the kernel refuses the path to a sink: another tool holds it or the trace \
         IDs, or memory is short) or CPU 1 (no path to a sink). You can stop any other tool that traces"
    );
}
