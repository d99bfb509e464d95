//! Black-box tests of the `pennant` binary, in one test binary so that they share servers and one link.
#![allow(
    clippy::unwrap_used,
    clippy::panic,
    reason = "a failed step fails the test"
)]

mod access;
mod addons;
mod app_commands;
mod applications;
mod database_operations;
mod databases;
mod fleet_commands;
mod harness;
mod isolation;
mod manifests;
mod migration;
mod overrides;
mod preview;
mod propagation;
mod rendering;
mod rollouts;
mod scheduling;
mod selection;
mod stored_data;
