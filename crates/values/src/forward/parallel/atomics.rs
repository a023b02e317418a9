//! Which instructions order threads, and which of them the Arm memory model lets change places.
//!
//! The planner tries the orders of atomic pieces that keep each thread's own. Arm guarantees that one only after an
//! acquire, before a release, from a release to an acquire other than LDAPR, and across a barrier. An atomic that may
//! pass another becomes a plain piece, whose accesses race like any others.

use etmdb_history::Position;

use crate::forward::concurrency::{Atomic, Piece, PieceKind};

/// An instruction that matters for the order of threads.
#[derive(Clone, Copy)]
pub enum Mark {
    Call,
    /// A full barrier.
    Barrier,
    Atomic(Atomic),
    LoadExclusive {
        acquires: bool,
    },
    StoreExclusive {
        releases: bool,
    },
}

impl Mark {
    pub fn of(opcode: u32) -> Option<Self> {
        let bit = |n: u32| opcode >> n & 1 == 1;
        if opcode & 0xffe0_001f == 0xd400_0001 {
            Some(Self::Call)
        } else if opcode & 0xffff_f3df == 0xd503_339f {
            // DMB and DSB. The non-shareable ones order nothing for other cores.
            (opcode >> 8 & 15 != 7).then_some(Self::Barrier)
        } else if opcode & 0x3fff_fc00 == 0x38bf_c000 {
            // LDAPR.
            Some(Self::Atomic(Atomic { follows_releases: false, ..Atomic::load_acquire() }))
        } else if opcode & 0x3f20_0c00 == 0x3820_0000 {
            // LDADD to SWP. With no register to load, they do not acquire.
            Some(Self::Atomic(Atomic::store(bit(23) && opcode & 31 != 31, bit(22))))
        } else if opcode & 0x3f00_0000 != 0x0800_0000 {
            None
        } else if bit(21) && (bit(23) || !bit(31)) {
            // CAS and CASP.
            Some(Self::Atomic(Atomic { may_only_load: true, ..Atomic::store(bit(22), bit(15)) }))
        } else {
            match (bit(23), bit(22), bit(15)) {
                (false, true, acquires) => Some(Self::LoadExclusive { acquires }),
                (false, false, releases) => Some(Self::StoreExclusive { releases }),
                (true, true, true) => Some(Self::Atomic(Atomic::load_acquire())),
                (true, false, true) => Some(Self::Atomic(Atomic::store(false, true))),
                // LDLAR and STLLR order only a limited region.
                (true, _, false) => None,
            }
        }
    }
}

/// Makes those of a thread's atomic pieces plain that may change places with another, and marks the stores that other
/// threads may see late. `fences` are the positions of its barriers and calls, in order.
pub fn allow_reordering(pieces: &mut [Piece], fences: &[Position]) {
    let mut kept: Vec<(usize, Atomic)> = Vec::new();
    for index in 0..pieces.len() {
        let PieceKind::Atomic(own) = pieces[index].kind else { continue };
        let (start, earliest) = (pieces[index].positions.start, pieces[index].earliest);
        let fence = fences[..fences.partition_point(|&fence| fence < start)].last();
        let is_near = |piece: &Piece| piece.latest >= earliest && fence.is_none_or(|&at| at < piece.positions.start);
        for place in (0..kept.len()).rev() {
            let (earlier, theirs) = kept[place];
            if !is_near(&pieces[earlier]) {
                break;
            } else if stay_in_order(theirs, own) {
                // Only the load of an acquire is ordered before what follows.
                let is_store_late = theirs.acquires && !theirs.releases && !own.surely_releases();
                pieces[earlier].kind = PieceKind::Atomic(Atomic { is_store_late, ..theirs });
                // All before it is ordered through it, unless it may turn out to be a plain load.
                if theirs.acquires || !theirs.may_only_load {
                    break;
                }
            } else if own.follows_releases {
                pieces[earlier].kind = PieceKind::Plain;
                kept.remove(place);
            } else {
                pieces[index].kind = PieceKind::Plain;
                break;
            }
        }
        if pieces[index].kind != PieceKind::Plain {
            kept.push((index, own));
        }
    }
}

/// Whether two atomics of one thread take effect in their order. A compare-and-swap that fails releases nothing, and
/// one that does not acquire either is then run as a plain load.
fn stay_in_order(first: Atomic, second: Atomic) -> bool {
    let is_release = second.surely_releases() || second.releases && !second.acquires;
    first.acquires || is_release || first.releases && second.follows_releases
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::forward::concurrency::Clock;

    const LDADD: u32 = 0xf820_0022;
    const LDADDAL: u32 = 0xf8e0_0022;
    const CASA: u32 = 0xc8e0_7c22;
    const CASL: u32 = 0xc8a0_fc22;
    const SWPL: u32 = 0xf860_8022;
    const LDAR: u32 = 0xc8df_fc20;
    const LDAPR: u32 = 0xf8bf_c020;
    const STLR: u32 = 0xc89f_fc20;
    const DMB_ISH: u32 = 0xd503_3bbf;
    const DMB_ISHST: u32 = 0xd503_3abf;

    /// Returns what becomes of each atomic among instructions that are so many ticks apart: `k` if it keeps its place,
    /// `l` if its store may be late, and `p` if it is plain.
    fn fates(opcodes: &[u32], ticks: u64) -> String {
        let (mut pieces, mut fences) = (Vec::new(), Vec::new());
        for (at, &opcode) in (0..).zip(opcodes) {
            match Mark::of(opcode) {
                Some(Mark::Atomic(atomic)) => pieces.push(Piece {
                    positions: Position(at)..Position(at + 1),
                    earliest: at * ticks,
                    latest: at * ticks + 10,
                    kind: PieceKind::Atomic(atomic),
                    ends_in_call: false,
                    clock: Clock::default(),
                }),
                Some(_) => fences.push(Position(at)),
                None => {}
            }
        }
        allow_reordering(&mut pieces, &fences);
        let fate = |piece: &Piece| match piece.kind {
            PieceKind::Atomic(Atomic { is_store_late: true, .. }) => 'l',
            PieceKind::Atomic(_) => 'k',
            _ => 'p',
        };
        pieces.iter().map(fate).collect()
    }

    #[test]
    fn atomics_that_arm_may_reorder_do_not_both_keep_their_places() {
        assert_eq!(fates(&[LDADD, LDADD], 0), "kp");
        assert_eq!(fates(&[LDADD, DMB_ISHST, LDADD], 0), "kp");
        assert_eq!(fates(&[STLR, LDAPR], 0), "kp");
        assert_eq!(fates(&[SWPL, LDADD], 0), "kp");
        assert_eq!(fates(&[LDADD, CASA], 0), "pk");
        assert_eq!(fates(&[LDADD, CASL, LDAR], 0), "pkk");
        assert_eq!(fates(&[CASA, LDAR], 0), "lk");
    }

    #[test]
    fn locks_barriers_and_time_keep_atomics_in_order() {
        assert_eq!(fates(&[CASA, SWPL, CASA, SWPL], 0), "kkkk");
        assert_eq!(fates(&[STLR, LDAR], 0), "kk");
        assert_eq!(fates(&[LDADDAL, LDADD, LDADDAL], 0), "kkk");
        assert_eq!(fates(&[LDADD, DMB_ISH, LDADD], 0), "kk");
        assert_eq!(fates(&[LDADD, LDADD], 11), "kk");
    }
}
