use pointsman::routing::{Balancer, Balancing, Candidate, Route, Subject, TargetSpec, WeightedTarget};
use proptest::prelude::*;
use xxhash_rust::xxh64::xxh64;

use crate::{get, seeded};

fn candidates(weights: &[u16]) -> Vec<Candidate> {
    let candidate = |(endpoint, &weight)| Candidate { endpoint, weight, seed: xxh64(&[endpoint as u8], 0) };
    weights.iter().enumerate().map(candidate).collect()
}

fn pick(balancer: &mut Balancer, hash: Option<u64>) -> usize {
    balancer.pick(hash, &mut fastrand::Rng::with_seed(1), |_| true, |_| 0).unwrap()
}

fn sticky(legs: &[(&str, u32)]) -> Route {
    let leg = |&(subset, weight): &(&str, u32)| WeightedTarget {
        weight,
        ..WeightedTarget::to(TargetSpec { subset: subset.into(), ..TargetSpec::new("shop".into()) }.build())
    };
    Route { legs: legs.iter().map(leg).collect(), sticky: Some(Subject::Header("user".into())), ..Route::default() }
}

fn canary_users(route: &Route) -> Vec<u32> {
    let subset = |user: &u32| {
        let leg = route.pick_split(&get("/", &[("user", user.to_string())]), fastrand::u64(..), |_| true).unwrap();
        route.legs[leg].primary.subset.as_str()
    };
    (0..2000).filter(|user| subset(user) == "canary").collect()
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn each_round_gives_each_instance_its_weight(weights in prop::collection::vec(1u16..=128, 2..8), start: u64) {
        let mut balancer = Balancer::new(Balancing::RoundRobin, candidates(&weights), start);
        let mut counts = vec![0; weights.len()];
        (0..weights.iter().sum()).for_each(|_: u16| counts[pick(&mut balancer, None)] += 1);
        prop_assert_eq!(counts, weights);
    }

    #[test]
    fn an_instance_that_leaves_moves_few_other_users(count in 3usize..9, maglev: bool) {
        let policy = if maglev { Balancing::Maglev } else { Balancing::RingHash { min_size: 1024, max_size: 1 << 23 } };
        let mut before = Balancer::new(policy, candidates(&vec![1; count]), 0);
        let mut after = Balancer::new(policy, candidates(&vec![1; count - 1]), 0);
        let homes = (0..2000u32).map(|user| Some(xxh64(&user.to_le_bytes(), 0))).map(|user| (pick(&mut before, user), pick(&mut after, user)));
        let moved = homes.filter(|(before, after)| before != after && *before != count - 1).count();
        let allowed = if maglev { 40 } else { 0 };
        prop_assert!(moved <= allowed, "{moved} moved");
    }

    #[test]
    fn a_rising_canary_keeps_its_users_whatever_the_order_of_legs(low in 1u32..5000, rise in 1u32..5000) {
        let before = canary_users(&sticky(&[("stable", 10_000 - low), ("canary", low)]));
        let after = canary_users(&sticky(&[("canary", low + rise), ("stable", 10_000 - low - rise)]));
        prop_assert!(before.iter().all(|user| after.binary_search(user).is_ok()));
        prop_assert!((after.len() as u32 * 5).abs_diff(low + rise) < 400);
    }
}
