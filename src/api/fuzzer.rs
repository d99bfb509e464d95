//! A seeded mutation fuzzer for unit tests. It is in `api` because every module may import that.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

pub(crate) const EDGE_CASE_STRINGS: [&str; 18] = [
    "",
    " ",
    "\n",
    "\r",
    "\t",
    "\0",
    "é",
    "\u{85}",
    "\u{2028}",
    "\u{feff}",
    "😀",
    "-",
    "0",
    "-1",
    "2147483648",
    "9223372036854775807",
    "-9223372036854775808",
    "99999999999999999999999999999999999999999",
];

/// Checks `samples`, and then `rounds` mutated samples. Reports up to 8 failing inputs.
pub(crate) fn run_fuzzer<T: Clone + std::fmt::Debug>(
    samples: &[T],
    rounds: u64,
    mutate: impl Fn(&mut T, &mut Rng),
    check: impl Fn(&T),
) {
    let read_variable =
        |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let mut rng = Rng::with_seed(read_variable("PENNANT_FUZZ_SEED", 1));
    let mutated_inputs =
        (0..read_variable("PENNANT_FUZZ_ROUNDS", 2000) * rounds / 2000).map(|_| {
            let mut input = rng.choice(samples).unwrap().clone();
            for _ in 0..rng.u8(1..5) {
                mutate(&mut input, &mut rng);
            }
            input
        });
    let inputs = samples.iter().cloned().chain(mutated_inputs);
    let failing_inputs: Vec<T> = inputs
        .filter(|input| catch_unwind(AssertUnwindSafe(|| check(input))).is_err())
        .take(8)
        .collect();
    assert!(
        failing_inputs.is_empty(),
        "failing inputs: {failing_inputs:?}"
    );
}

/// Mutates `samples` by splicing in `tokens`, edge-case strings and substrings of other samples.
pub(crate) fn fuzz_text(samples: &[&str], tokens: &[&str], rounds: u64, check: impl Fn(&str)) {
    let choose_range = |text: &str, rng: &mut Rng| {
        let start = text.floor_char_boundary(rng.usize(..=text.len()));
        start..text.floor_char_boundary(start + rng.usize(..6) * rng.usize(..3))
    };
    let splice = |text: &mut String, rng: &mut Rng| {
        let other = rng.choice(samples).unwrap();
        let pieces = [
            *rng.choice(tokens).unwrap(),
            rng.choice(EDGE_CASE_STRINGS).unwrap(),
            &other[choose_range(other, rng)],
        ];
        text.replace_range(choose_range(text, rng), pieces[rng.usize(..3)]);
    };
    run_fuzzer(
        &samples
            .iter()
            .map(|sample| (*sample).to_owned())
            .collect::<Vec<_>>(),
        rounds,
        splice,
        |text| check(text),
    );
}
