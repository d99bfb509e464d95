//! The series of `pennant_member_requests_total`.

use std::borrow::Cow;
use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;

use super::write::SyncOutcome;
use crate::runtime::client::Error;

type SeriesLabels = [(&'static str, Cow<'static, str>); 2];

/// Counts completed sync actions, by cluster and outcome.
pub(crate) type SyncRequestCounter = Family<SeriesLabels, Counter>;

/// An index into [`OUTCOME_LABELS`].
#[derive(Clone, Copy)]
enum RequestOutcome {
    Applied,
    Repaired,
    Removed,
    Skipped,
    Throttled,
    Rejected,
    Unreachable,
}

const OUTCOME_LABELS: [&str; 7] = [
    "applied",
    "repaired",
    "removed",
    "skipped",
    "throttled",
    "refused",
    "unreachable",
];

impl RequestOutcome {
    fn from_result(result: &Result<SyncOutcome, Error>) -> Self {
        match result {
            Ok(SyncOutcome::Applied { drift: Some(_), .. }) => Self::Repaired,
            Ok(SyncOutcome::Applied { .. }) => Self::Applied,
            Ok(SyncOutcome::Removed) => Self::Removed,
            Ok(
                SyncOutcome::InSync(_)
                | SyncOutcome::Found(_)
                | SyncOutcome::Skipped(_)
                | SyncOutcome::Absent,
            ) => Self::Skipped,
            Err(error) if error.is_throttled() => Self::Throttled,
            Err(error) if error.has_response() || error.is_persistent() => Self::Rejected,
            Err(_) => Self::Unreachable,
        }
    }
}

/// The counters of one member. Each series is created on its first use.
pub(crate) struct RequestMetrics {
    family: SyncRequestCounter,
    cluster_name: Arc<str>,
    counters: [Option<Counter>; OUTCOME_LABELS.len()],
}

impl RequestMetrics {
    pub(crate) fn new(family: SyncRequestCounter, cluster_name: Arc<str>) -> Self {
        Self {
            family,
            cluster_name,
            counters: Default::default(),
        }
    }

    pub(crate) fn record_result(&mut self, result: &Result<SyncOutcome, Error>) {
        let index = RequestOutcome::from_result(result) as usize;
        let counter = self.counters[index].get_or_insert_with(|| {
            let labels = build_labels(&self.cluster_name, OUTCOME_LABELS[index]);
            Counter::clone(&self.family.get_or_create(&labels))
        });
        counter.inc();
    }
}

/// Removes every series of `cluster`.
pub(crate) fn remove_cluster_series(family: &SyncRequestCounter, cluster: &str) {
    for outcome in OUTCOME_LABELS {
        family.remove(&build_labels(cluster, outcome));
    }
}

fn build_labels(cluster: &str, outcome: &'static str) -> SeriesLabels {
    [
        ("cluster", cluster.to_owned().into()),
        ("outcome", outcome.into()),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::propagation::sync::LiveObject;

    #[test]
    fn read_of_object_in_sync_is_not_counted_as_applied() {
        let family = SyncRequestCounter::default();
        let get_count = |outcome| Some(family.get(&build_labels("eu", outcome))?.get());
        let live = LiveObject::from_json(r#"{"metadata":{}}"#, "v1", "Secret", None).unwrap();
        let mut metrics = RequestMetrics::new(family.clone(), "eu".into());
        metrics.record_result(&Ok(SyncOutcome::InSync(live.clone())));
        assert_eq!(["applied", "skipped"].map(get_count), [None, Some(1)]);
        metrics.record_result(&Ok(SyncOutcome::Applied { live, drift: None }));
        assert_eq!(["applied", "skipped"].map(get_count), [Some(1), Some(1)]);
        remove_cluster_series(&family, "eu");
        assert_eq!(["applied", "skipped"].map(get_count), [None, None]);
    }
}
