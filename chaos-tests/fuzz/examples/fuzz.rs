//! The libFuzzer program. `../run` builds it, and names the target and its corpus in the environment.

#![no_main]

use std::sync::LazyLock;

use rackem_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("RACKEM_FUZZ_TARGET").unwrap_or_default();
    let names = TARGETS.map(|target| target.name).join(", ");
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| panic!("the targets are {names}"))
});

libfuzzer_sys::fuzz_target!(
    init: {
        let corpus = std::env::var("RACKEM_FUZZ_CORPUS").expect("RACKEM_FUZZ_CORPUS is set");
        for (i, seed) in (TARGET.seeds)().into_iter().enumerate() {
            std::fs::write(format!("{corpus}/seed-{i}"), seed).expect("the corpus can be written");
        }
    },
    |bytes: &[u8]| {
        (TARGET.run)(bytes);
    }
);
