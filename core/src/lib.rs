//! Every decision that Shipshape makes, as synchronous functions of a snapshot. The time is always an argument.

mod annotations;
pub mod backtest;
pub mod calendar;
pub mod cleanup;
pub mod clock;
pub mod grouping;
pub mod holds;
pub mod object;
pub mod packed;
pub mod permits;
pub mod placement;
pub mod pod_names;
pub mod pods;
pub mod rabbitmq;
pub mod reach;
pub mod restore;
pub mod rightsizing;
pub mod rollout;
#[cfg(test)]
mod simulation;
pub mod sizing_findings;
pub mod sync;
pub mod trial;
pub mod usage;
pub mod waste;

/// Reads a test's inline YAML.
#[cfg(test)]
fn yaml<T: serde::de::DeserializeOwned>(text: &str) -> T {
    serde_json::from_value(serde_saphyr::from_str(text).unwrap()).unwrap()
}

/// Property tests run from a fixed seed, so that a failure repeats.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() }
}
