//! I/O building blocks with no domain logic: the API client, watches, queues and leader election.

pub mod client;
pub(crate) mod cluster_uid;
pub mod connect;
pub(crate) mod duration;
pub mod gateway_client;
pub(crate) mod leader_election;
pub(crate) mod member_directory;
pub(crate) mod poll;
pub(crate) mod progress;
pub(crate) mod queue;
pub(crate) mod reflector;
pub(crate) mod stderr;
pub(crate) mod task;
pub(crate) mod watch_registry;
