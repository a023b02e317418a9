//! Traces a few instructions whose path is known, on each CPU, as a recording would.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use gdbstub_target::{Signal, StopReason, ThreadId, arm};

use crate::debugger::take_entries;
use crate::history::{Attribution, Cursor, Histories};
use crate::image::Address;
use crate::live::{Board, Cpus, Process, TraceOptions, TraceSetup, set_affinity};
use crate::report::Causes;

const ROUNDS: u32 = 100;
const A64_CODE: [u32; 6] = [
    0xd280_0000 | ROUNDS << 5, // 0:  mov  x0, #ROUNDS
    0x9400_0004,               // 4:  bl   20
    0xf100_0400,               // 8:  subs x0, x0, #1
    0x54ff_ffc1,               // 12: b.ne 4
    0xd420_0000,               // 16: brk  #0
    0xd65f_03c0,               // 20: ret
];
const A32_CODE: [u32; 6] = [
    0xe3a0_0000 | ROUNDS, // 0:  mov  r0, #ROUNDS
    0xeb00_0002,          // 4:  bl   20
    0xe250_0001,          // 8:  subs r0, r0, #1
    0x1aff_fffc,          // 12: bne  4
    0xe7f0_01f0,          // 16: udf  #16, which Linux takes for a breakpoint
    0xe12f_ff1e,          // 20: bx   lr
];
/// Only to turn a hang into a failure.
const TIME_LIMIT: Duration = Duration::from_secs(60);

pub struct SelfTest {
    process: Board,
    start: Address,
    pub setup: TraceSetup,
}

impl SelfTest {
    /// The code goes over the first instructions of a copy of ourselves, which never runs any others.
    pub fn start(options: &TraceOptions) -> anyhow::Result<Self> {
        let mut process = Board::launch(std::env::current_exe()?.as_os_str(), &[], false)?;
        let (thread, pc) = (ThreadId(process.id()), process.architecture().pc());
        let start = Address(process.registers(thread)?.get_u64(pc).context("it has no pc")? & !3);
        let code = if cfg!(target_arch = "arm") {
            let cpsr = process.registers(thread)?.get(arm::CPSR).context("it has no cpsr")?;
            process.write_register(thread, arm::CPSR, cpsr & !u128::from(arm::CPSR_THUMB))?;
            A32_CODE
        } else {
            A64_CODE
        };
        process.write_memory(start, code.map(u32::to_le_bytes).as_flattened())?;
        let setup = process.start_trace(options)?;
        Ok(Self { process, start, setup })
    }

    /// Returns how many instructions were checked.
    pub fn run_on(&mut self, cpu: u32) -> anyhow::Result<u64> {
        let thread = ThreadId(self.process.id());
        set_affinity(thread, &Cpus([cpu].into()))?;
        self.process.write_register(thread, self.process.architecture().pc(), self.start.0.into())?;
        self.process.resume(&[], true)?;
        let stop = self.process.wait(TIME_LIMIT)?.map(|stop| stop.reason);
        ensure!(stop == Some(StopReason::Signal(Signal::TRAP)), "the test program did not reach its end");

        let mut histories = Histories::new(Attribution::ByContext);
        take_entries(&mut self.process, Some(&self.setup)).into_iter().for_each(|entry| histories.apply(entry));
        let history = &*histories.thread(thread);
        let mut losses = [history.lost_before()].into_iter().chain(history.gaps().map(|(_, causes)| causes));
        if let Some(causes) = losses.find(|causes| !causes.is_empty()) {
            bail!("{}", Causes(causes));
        }
        ensure!(history.instructions() > 0, "the sink delivered no instructions");

        let path = [&[0][..], &[4, 20, 8, 12].repeat(ROUNDS as usize)].concat();
        let mut cursor = Cursor::default();
        let traced = (0..history.instructions()).map(|number| cursor.pc(history, history.first() + number));
        ensure!(traced.eq(path.iter().map(|&offset| Some(self.start + offset))), "the trace is not the path that ran");
        Ok(history.instructions())
    }
}
