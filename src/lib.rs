//! Pennant propagates Kubernetes objects from a hub to member clusters.
//!
//! What a member should hold is a function of the template, the policies, the cluster and a little prior state, so
//! it is computed and never stored:
//!
//! ```text
//! files or hub watch -> choose policy -> place -> override -> expand databases -> apply to members
//!                                                             status <- watch members <-+
//! ```

#![warn(unreachable_pub)]

pub mod api;
pub(crate) mod application;
pub mod cli;
pub mod controller;
pub mod database;
pub(crate) mod federation;
pub(crate) mod helm;
pub mod manifest;
pub(crate) mod preview;
pub mod propagation;
pub mod runtime;
pub mod sandbox;

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod layout_tests;
