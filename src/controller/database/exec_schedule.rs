//! When the role probes, the configuration reloads and the data check of a replica group are due.

use std::time::Duration;

use tokio::time::Instant;

use super::exec_limiter::{PodResponsiveness, SLOW_EXEC_THRESHOLD};
use crate::api::exec::ExecCommand;
use crate::database::replication::{DatabaseInstance, RoleProbeError};

/// An older result of the `hasData` command is discarded, since clients may have written since.
const MAX_DATA_CHECK_AGE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct PodExecSchedule {
    last_observed: PodObservation,
    /// Starts the next probe regardless of the interval.
    pub(crate) is_probe_due: bool,
    pub(crate) probe: ExecState,
    pub(crate) reload: ExecState,
    /// The number of consecutive probes that hung and did not reach the pod.
    hung_probe_count: u32,
}

/// The fields of a pod whose change triggers a role probe.
#[derive(Default, PartialEq)]
struct PodObservation {
    is_ready: bool,
    is_running: bool,
    role: Option<String>,
}

impl PodExecSchedule {
    /// Returns whether `instance` changed since the last call, in which case a probe is due.
    pub(crate) fn record_observation(&mut self, instance: &DatabaseInstance) -> bool {
        let observation = PodObservation {
            is_ready: instance.is_ready,
            is_running: instance.started_at.is_some(),
            role: instance.role.as_ref().map(|role| role.name.clone()),
        };
        let has_changed = self.last_observed != observation;
        self.last_observed = observation;
        self.is_probe_due |= has_changed;
        has_changed
    }

    /// Records a probe that ended after `duration`, with `error` if it failed.
    pub(crate) fn record_probe(&mut self, duration: Duration, error: Option<&RoleProbeError>) {
        self.probe = ExecState::Finished(Instant::now());
        let is_hung = matches!(error, Some(RoleProbeError::Unreachable(_)))
            && duration >= SLOW_EXEC_THRESHOLD;
        self.hung_probe_count = if is_hung {
            self.hung_probe_count.saturating_add(1)
        } else {
            0
        };
    }

    pub(crate) fn get_responsiveness(&self) -> PodResponsiveness {
        match self.hung_probe_count {
            0 => PodResponsiveness::Responsive,
            _ => PodResponsiveness::Unresponsive,
        }
    }

    /// Doubles `interval` for each hung probe, up to `max_interval`.
    pub(crate) fn apply_backoff(&self, interval: Duration, max_interval: Duration) -> Duration {
        interval
            .saturating_mul(2_u32.saturating_pow(self.hung_probe_count))
            .min(max_interval)
    }
}

/// What a run of the `hasData` command is valid for.
#[derive(Clone, PartialEq)]
pub(crate) struct DataCheckTarget {
    pub(crate) request_id: String,
    pub(crate) pod: String,
    pub(crate) run_id: String,
    pub(crate) exec: ExecCommand,
}

pub(crate) struct DataCheckResult {
    pub(crate) target: DataCheckTarget,
    /// `None` if the command failed.
    pub(crate) has_data: Option<bool>,
    pub(crate) finished_at: Instant,
}

impl DataCheckResult {
    /// Whether this is a recent result for `target`. Call it after the reconcile's last read.
    pub(crate) fn is_valid_for(&self, target: Option<&DataCheckTarget>) -> bool {
        target == Some(&self.target) && self.finished_at.elapsed() <= MAX_DATA_CHECK_AGE
    }
}

/// The `hasData` command, which repeats while a restore waits for it. Each result is used by one
/// reconcile only, so a restore never starts on an old one.
#[derive(Default)]
pub(crate) struct DataCheck {
    /// Set by each reconcile that needs a result.
    pub(crate) target: Option<DataCheckTarget>,
    state: ExecState,
    result: Option<DataCheckResult>,
}

impl DataCheck {
    /// Like [`ExecState::start_if_due`], and returns the command to run.
    pub(crate) fn start_if_due(
        &mut self,
        interval: Duration,
        wake_at: &mut Instant,
    ) -> Option<DataCheckTarget> {
        let target = self.target.as_ref()?;
        self.state
            .start_if_due(interval, wake_at)
            .then(|| target.clone())
    }

    pub(crate) fn record_result(&mut self, result: DataCheckResult) {
        self.state = ExecState::Finished(result.finished_at);
        self.result = Some(result);
    }

    /// Clears `target`, and returns the unused result.
    pub(crate) fn begin_reconcile(&mut self) -> Option<DataCheckResult> {
        self.target = None;
        self.result.take()
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) enum ExecState {
    #[default]
    NotStarted,
    Running,
    Finished(Instant),
}

impl ExecState {
    /// Returns true, and changes to `Running`, unless the exec is running or finished less than
    /// `interval` ago. In the latter case, lowers `wake_at` to the time when it is due.
    pub(crate) fn start_if_due(&mut self, interval: Duration, wake_at: &mut Instant) -> bool {
        match *self {
            Self::Running => false,
            Self::Finished(finished_at) if finished_at.elapsed() < interval => {
                *wake_at = (finished_at + interval).min(*wake_at);
                false
            }
            _ => {
                *self = Self::Running;
                true
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn exec_starts_once_per_interval() {
        let interval = Duration::from_secs(10);
        let finished_at = Instant::now();
        let mut wake_at = finished_at + interval * 6;
        let mut state = ExecState::Finished(finished_at);
        assert!(!state.start_if_due(interval, &mut wake_at));
        assert_eq!(wake_at, finished_at + interval);

        tokio::time::advance(interval).await;
        assert!(state.start_if_due(interval, &mut wake_at));
        assert!(!state.start_if_due(Duration::ZERO, &mut wake_at));
    }

    #[tokio::test]
    async fn only_hung_probes_back_off_until_the_pod_responds() {
        let unreachable = RoleProbeError::Unreachable(String::new());
        let timeout = Duration::from_secs(10);
        let mut schedule = PodExecSchedule::default();
        for (duration, error, expected_seconds) in [
            (Duration::ZERO, Some(&unreachable), 1),
            (timeout, Some(&RoleProbeError::NoResponse), 1),
            (timeout, Some(&unreachable), 2),
            (timeout, Some(&unreachable), 4),
            (timeout, Some(&unreachable), 8),
            (timeout, Some(&unreachable), 10),
            (timeout, None, 1),
        ] {
            schedule.record_probe(duration, error);
            let interval = schedule.apply_backoff(Duration::from_secs(1), timeout);
            assert_eq!(interval.as_secs(), expected_seconds);
            assert_eq!(
                schedule.get_responsiveness() == PodResponsiveness::Responsive,
                expected_seconds == 1
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn data_check_result_is_used_once_and_only_while_recent() {
        let target = DataCheckTarget {
            request_id: "restore".into(),
            pod: "orders-0".into(),
            run_id: "uid/0".into(),
            exec: ExecCommand {
                container: "database".into(),
                command: Vec::new(),
            },
        };
        let mut check = DataCheck::default();
        let mut wake_at = Instant::now();
        for (age, is_usable) in [(Duration::ZERO, true), (MAX_DATA_CHECK_AGE * 2, false)] {
            assert!(check.start_if_due(Duration::ZERO, &mut wake_at).is_none());
            check.target = Some(target.clone());
            let started = check.start_if_due(Duration::ZERO, &mut wake_at).unwrap();
            assert!(check.start_if_due(Duration::ZERO, &mut wake_at).is_none());
            check.record_result(DataCheckResult {
                target: started,
                has_data: Some(false),
                finished_at: Instant::now(),
            });
            let result = check.begin_reconcile().unwrap();
            tokio::time::advance(age).await;
            assert_eq!(result.is_valid_for(Some(&target)), is_usable);
            assert!(!result.is_valid_for(None));
            assert!(check.begin_reconcile().is_none());
        }
    }
}
