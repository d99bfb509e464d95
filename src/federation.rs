//! Decisions that span the members of one template: autoscaling, descheduling, and the endpoints of
//! Services. No I/O; `controller::federation` executes them.

pub(crate) mod autoscaler;
pub(crate) mod cron;
pub(crate) mod descheduler;
pub(crate) mod endpoints;
pub(crate) mod replication;
pub(crate) mod service_imports;
