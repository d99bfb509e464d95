//! Pure functions from a resource template, policies and clusters to the desired state of each member cluster.
//!
//! Each module imports only those before it in this order: interpreter, scheduler, overrides, plan, rollout, sync, status.

pub mod interpreter;
pub mod overrides;
pub mod plan;
pub mod rollout;
pub mod scheduler;
pub(crate) mod status;
pub mod sync;
