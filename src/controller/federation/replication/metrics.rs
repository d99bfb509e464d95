//! The gauges of each ReplicationPolicy.

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::api::condition::find_condition;
use crate::api::object::ObjectKey;
use crate::api::replication::{ClusterState, FAILOVER_READY, ReplicationStatus};

type Labels = Vec<(&'static str, String)>;

/// The gauge families. A clone shares them.
#[derive(Clone, Default)]
pub(crate) struct ReplicationMetrics {
    cluster_up: Family<Labels, Gauge>,
    lag_bytes: Family<Labels, Gauge>,
    failover_ready: Family<Labels, Gauge>,
}

impl ReplicationMetrics {
    pub(crate) fn register_in(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        for (name, help, family) in [
            (
                "replication_cluster_up",
                "Whether a primary cluster is writable, or a standby cluster streams",
                &metrics.cluster_up,
            ),
            (
                "replication_lag_bytes",
                "The primary's WAL that a standby cluster has not replayed",
                &metrics.lag_bytes,
            ),
            (
                "replication_failover_ready",
                "Whether the hub could fail over a Synchronous database without data loss",
                &metrics.failover_ready,
            ),
        ] {
            registry.register(name, help, family.clone());
        }
        metrics
    }
}

/// The series of one policy, which are removed when it is dropped.
pub(super) struct PolicyMetrics {
    metrics: ReplicationMetrics,
    policy_labels: Labels,
    series: Vec<(Family<Labels, Gauge>, Labels)>,
}

impl PolicyMetrics {
    pub(super) fn new(metrics: ReplicationMetrics, policy: &ObjectKey) -> Self {
        Self {
            metrics,
            policy_labels: vec![
                ("namespace", policy.namespace().to_owned()),
                ("policy", policy.name().to_owned()),
            ],
            series: Vec::new(),
        }
    }

    pub(super) fn clear_series(&mut self) {
        for (family, labels) in self.series.drain(..) {
            family.remove(&labels);
        }
    }

    pub(super) fn set_series(&mut self, status: &ReplicationStatus) {
        self.clear_series();
        let mut set_gauge =
            |family: &Family<Labels, Gauge>, labels: &[(&'static str, String)], value: i64| {
                let labels = [&*self.policy_labels, labels].concat();
                family.get_or_create(&labels).set(value);
                self.series.push((family.clone(), labels));
            };
        for cluster in &status.clusters {
            let labels = [
                ("cluster", cluster.name.clone()),
                ("role", cluster.role.to_string()),
            ];
            let is_up = matches!(
                cluster.state,
                ClusterState::Writable | ClusterState::Streaming
            );
            set_gauge(&self.metrics.cluster_up, &labels, is_up.into());
            if let Some(lag) = cluster.lag_bytes {
                set_gauge(
                    &self.metrics.lag_bytes,
                    &labels[..1],
                    lag.try_into().unwrap_or(i64::MAX),
                );
            }
        }
        if let Some(condition) = find_condition(&status.conditions, FAILOVER_READY) {
            set_gauge(
                &self.metrics.failover_ready,
                &[],
                condition.is_true().into(),
            );
        }
    }
}

impl Drop for PolicyMetrics {
    fn drop(&mut self) {
        self.clear_series();
    }
}
