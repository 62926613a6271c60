//! Picks one of a target's usable instances.

use xxhash_rust::xxh64::xxh64;

/// A prime, as Maglev needs, and the size that Envoy uses.
const MAGLEV_SLOTS: usize = 65_537;
const MAX_RING_POINTS: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Balancing {
    #[default]
    RoundRobin,
    Random,
    LeastRequest {
        choices: u32,
    },
    RingHash {
        min_size: u64,
        max_size: u64,
    },
    Maglev,
}

/// An endpoint that is eligible for load balancing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidate {
    /// Its position among the target's endpoints.
    pub endpoint: usize,
    pub weight: u16,
    /// A hash of its address, so that every sidecar places it alike.
    pub seed: u64,
}

/// A load balancer. Every policy uses a circular array of slots, in which an instance appears in proportion to its
/// weight. Policies differ in the order of the slots and in the slot at which a pick starts.
pub struct Balancer {
    policy: Balancing,
    candidates: Vec<Candidate>,
    /// Positions in `candidates`.
    slots: Vec<u32>,
    /// For `ring_hash`, the point at which each slot stands.
    points: Vec<u64>,
    next: usize,
}

impl Balancer {
    pub fn new(policy: Balancing, candidates: Vec<Candidate>, random: u64) -> Self {
        let (points, slots) = match policy {
            _ if candidates.len() < 2 => (Vec::new(), (0..candidates.len() as u32).collect()),
            Balancing::RingHash { min_size, max_size } => ring(&candidates, min_size, max_size),
            Balancing::Maglev => (Vec::new(), maglev(&candidates)),
            _ => (Vec::new(), interleave(&candidates)),
        };
        Self { policy, next: random as usize % slots.len().max(1), candidates, slots, points }
    }

    pub fn candidates(&self) -> &[Candidate] {
        &self.candidates
    }

    /// An endpoint that is `allowed`. `load` gives an endpoint's requests in flight.
    pub fn pick(
        &mut self,
        hash: Option<u64>,
        random: &mut fastrand::Rng,
        allowed: impl Fn(usize) -> bool,
        load: impl Fn(usize) -> u32,
    ) -> Option<usize> {
        if !self.candidates.iter().any(|candidate| allowed(candidate.endpoint)) {
            return None;
        }
        let count = self.slots.len();
        let candidate = |slot: usize| &self.candidates[self.slots[slot] as usize];
        let from = |start| (start..count).chain(0..start).find(|slot| allowed(candidate(*slot).endpoint));
        let slot = match (self.policy, hash) {
            (Balancing::RoundRobin, _) => from(self.next),
            (Balancing::LeastRequest { choices }, _) => {
                let draws = (0..choices.clamp(2, 64)).filter_map(|_| from(random.usize(..count)));
                draws.min_by_key(|slot| {
                    (u64::from(load(candidate(*slot).endpoint)) << 8) / u64::from(candidate(*slot).weight)
                })
            }
            (Balancing::RingHash { .. }, Some(hash)) => from(self.points.partition_point(|point| *point < hash)),
            (Balancing::Maglev, Some(hash)) => from((hash % count as u64) as usize),
            _ => from(random.usize(..count)),
        };
        let Some(slot) = slot else {
            // A very light instance may have no slot on a small ring.
            return self.candidates.iter().map(|candidate| candidate.endpoint).find(|endpoint| allowed(*endpoint));
        };
        self.next = slot + 1;
        Some(candidate(slot).endpoint)
    }
}

/// Spreads each instance's turns evenly over one round.
fn interleave(candidates: &[Candidate]) -> Vec<u32> {
    let unit =
        if candidates.iter().all(|other| other.weight == candidates[0].weight) { candidates[0].weight } else { 1 };
    let mut turns: Vec<(u32, u32)> = Vec::new();
    for (position, candidate) in candidates.iter().enumerate() {
        let count = u32::from(candidate.weight / unit);
        turns.extend((0..count).map(|turn| (((2 * turn + 1) << 16) / count, position as u32)));
    }
    turns.sort_unstable();
    turns.into_iter().map(|(_, position)| position).collect()
}

/// An instance's points do not depend on the other instances, so one that leaves moves only its own users. Hence each
/// unit of weight gets a fixed number of points, rather than a share of a fixed total.
fn ring(candidates: &[Candidate], min_size: u64, max_size: u64) -> (Vec<u64>, Vec<u32>) {
    let total: u64 = candidates.iter().map(|candidate| u64::from(candidate.weight)).sum();
    let limit = if max_size == 0 { MAX_RING_POINTS } else { max_size.min(MAX_RING_POINTS) };
    let per_weight = min_size.div_ceil(2).max(128).min(limit / total).max(1);
    let mut ring: Vec<(u64, u32)> = Vec::new();
    for (position, candidate) in candidates.iter().enumerate() {
        let points = 0..per_weight * u64::from(candidate.weight);
        ring.extend(points.map(|point| (xxh64(&point.to_le_bytes(), candidate.seed), position as u32)));
    }
    ring.sort_unstable();
    ring.into_iter().unzip()
}

/// Builds the Maglev table: instances take turns to claim the first free slot of their own permutation.
fn maglev(candidates: &[Candidate]) -> Vec<u32> {
    let mut order: Vec<usize> = (0..candidates.len()).collect();
    order.sort_unstable_by_key(|position| candidates[*position].seed);
    let sorted: Vec<Candidate> = order.iter().map(|position| candidates[*position]).collect();
    let mut cursors: Vec<usize> = sorted.iter().map(|candidate| candidate.seed as usize % MAGLEV_SLOTS).collect();
    let mut slots = vec![u32::MAX; MAGLEV_SLOTS];
    for turn in interleave(&sorted).into_iter().cycle().take(MAGLEV_SLOTS) {
        let cursor = &mut cursors[turn as usize];
        let seed = sorted[turn as usize].seed;
        let step = (seed >> 32) as usize % (MAGLEV_SLOTS - 1) + 1;
        while slots[*cursor] != u32::MAX {
            *cursor = (*cursor + step) % MAGLEV_SLOTS;
        }
        slots[*cursor] = order[turn as usize] as u32;
    }
    slots
}
