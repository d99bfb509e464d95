//! Lint findings for policies and templates. `pennant lint` and the hub's policy statuses share
//! their implementation: each plan yields a `TemplateUsage`, and a `UsageAggregator` combines them.

mod references;
mod report;
mod schema;

pub(crate) use report::{LocatedFinding, collect_findings};
