//! Waves, rollback and the removal limit, on real API servers.

mod plan;
mod releases;
mod removal_guard;
mod storage;
mod waves;
