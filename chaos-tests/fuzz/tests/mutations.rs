//! Every target on seeded mutations of its seeds, with no fuzzer.

use rackem_fuzz::TARGETS;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

#[test]
fn every_target_takes_its_seeds_and_survives_their_mutations() {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    for target in TARGETS {
        let mut refused = 0;
        for seed in (target.seeds)() {
            assert!((target.run)(&seed), "{}: {}", target.name, String::from_utf8_lossy(&seed));
            for _ in 0..500 {
                let mut input = seed.clone();
                for _ in 0..random.random_range(1..4) {
                    let [at, other] = [(); 2].map(|()| random.random_range(..input.len()));
                    match random.random_range(0..4) {
                        0 => input[at] ^= 1 << random.random_range(0..8),
                        1 => input[at] = input[other],
                        2 => input.insert(at, input[other]),
                        _ => drop(input.remove(at)),
                    }
                }
                refused += u32::from(!(target.run)(&input));
            }
        }
        assert!(refused > 0, "{} refuses nothing", target.name);
    }
}
