//! Decides which revision of a template each cluster receives.
//!
//! ```text
//! render --> RevisionGate: selects each cluster's stored revision --> binding and work
//!               |  latest manifests               ^ stored status
//!               v                                 |
//!            RolloutStore: groups templates, creates revisions, advances waves
//!               |
//!               v
//!            Rollouts and snapshots to store
//! ```
//!
//! A gated member object is only ever rendered from a revision in a stored Rollout, so a hub
//! restart changes no member object.

mod archive;
mod backfill;
mod change_summary;
mod deadline_queue;
mod grouping;
mod health;
mod history;
mod membership;
mod pages;
mod policy_status;
mod removal_guard;
mod retention;
mod revision_gate;
mod rollback_checks;
mod schedule;
mod snapshot;
mod store;
mod timers;
mod waves;

pub use archive::{SnapshotDecodeError, decode_snapshot, encode_snapshot};
pub(crate) use archive::{decode_page, encode_page, format_chunk_name, get_snapshot_id};
pub(crate) use grouping::can_be_replacement;
pub(crate) use health::RevisionHealth;
pub(crate) use pages::{ListPage, is_page_id};
pub(crate) use policy_status::compute_policy_status;
pub use removal_guard::RemovalGuard;
pub(crate) use removal_guard::{DEFAULT_REMOVAL_LIMIT, count_planned_removals};
pub(crate) use revision_gate::GateOutput;
pub use revision_gate::RevisionGate;
pub use snapshot::RenderSnapshot;
pub(crate) use snapshot::is_config_map_or_secret;
pub use store::RolloutStore;
pub(crate) use store::{GateInputs, RolloutHealthSource, RolloutWrite};

#[cfg(test)]
mod tests;
