//! RolloutPolicy and ClusterRolloutPolicy: the waves in which a change is applied to clusters.

mod window;

use jiff::SignedDuration;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};
use serde_json::Value;

pub(crate) use self::window::{MaintenanceWindow, find_next_window_start};
use super::selector::{ClusterAffinity, ResourceSelector};
use super::{FieldError, ValidationErrors, decode_field_strictly};
use crate::api::object::ObjectExt;
use crate::api::selector;

const DURATION_PATTERN: &str = r"^([0-9]+([.][0-9]+)?(ms|s|m|h))+$";
const PERCENTAGE_PATTERN: &str = r"^(100|[1-9]?[0-9])%$";
const WAVE_NAME_PATTERN: &str = r"^([A-Za-z0-9][-A-Za-z0-9_.]{0,61})?[A-Za-z0-9]$";
const MAX_WAVE_COUNT: usize = 64;

/// Selects the templates whose changes roll out in waves, and defines the waves.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RolloutPolicySpec {
    /// The templates. The ConfigMaps and Secrets that they reference roll out with them.
    #[schemars(length(min = 1))]
    pub(crate) resource_selectors: Vec<ResourceSelector>,
    /// The waves, in order. A cluster belongs to the first wave that selects it. Unselected
    /// clusters form an implicit last wave.
    #[schemars(length(min = 1, max = MAX_WAVE_COUNT))]
    pub(crate) waves: Vec<WaveSpec>,
    /// The timeout for a cluster to become healthy. The default is 10m.
    #[schemars(with = "Option<String>", regex(pattern = DURATION_PATTERN))]
    pub(crate) progress_deadline: Option<SignedDuration>,
    /// The action when a wave fails. The default is Rollback.
    pub(crate) on_failure: Option<WaveFailureAction>,
    /// Which of the selected templates share a rollout. The default is Workload.
    pub(crate) grouping: Option<RolloutGrouping>,
}

/// Which of the selected templates share a rollout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
pub(crate) enum RolloutGrouping {
    /// Each workload has its own rollout, which includes its ConfigMaps and Secrets.
    Workload,
    /// All selected templates share one rollout.
    Policy,
}

/// A set of clusters that are updated together.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WaveSpec {
    /// The wave's name, used in status and approvals.
    #[schemars(regex(pattern = WAVE_NAME_PATTERN))]
    pub(crate) name: String,
    /// The wave's clusters. Only the last wave may omit this, to select all remaining clusters.
    pub(crate) clusters: Option<ClusterAffinity>,
    /// The duration for which the wave must remain healthy before the next wave starts.
    #[schemars(with = "Option<String>", regex(pattern = DURATION_PATTERN))]
    pub(crate) soak: Option<SignedDuration>,
    /// The maximum number of clusters that update concurrently: a count, or a percentage that is
    /// rounded up. The default is all.
    #[schemars(with = "Option<Value>", regex(pattern = PERCENTAGE_PATTERN), extend("minimum" = 1))]
    pub(crate) max_concurrent: Option<CountOrPercent>,
    /// The maximum number of clusters that may fail: a count, or a percentage that is rounded down.
    /// The default is 0.
    #[schemars(with = "Option<Value>", regex(pattern = PERCENTAGE_PATTERN), extend("minimum" = 0))]
    pub(crate) max_failures: Option<CountOrPercent>,
    /// Whether the wave starts only after `pennant rollout approve`.
    #[serde(default)]
    pub(crate) approval: bool,
    /// The maintenance windows in which clusters may start to update. The default is any time.
    #[serde(default)]
    pub(crate) windows: Vec<MaintenanceWindow>,
}

/// The action when a wave fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
pub(crate) enum WaveFailureAction {
    /// The updated clusters are rolled back.
    Rollback,
    /// Every cluster keeps its current revision.
    Halt,
}

/// A number of clusters, absolute or relative to the size of a wave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CountOrPercent {
    /// An absolute count.
    Count(usize),
    /// A percentage from 0 to 100.
    Percent(usize),
}

impl<'de> Deserialize<'de> for CountOrPercent {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let percent = value
            .as_str()
            .and_then(|text| text.strip_suffix('%')?.parse().ok())
            .filter(|percent| *percent <= 100);
        let count = value.as_u64().and_then(|count| count.try_into().ok());
        let parsed = count.map(Self::Count).or(percent.map(Self::Percent));
        parsed.ok_or_else(|| de::Error::custom("expected an integer, or a percentage such as 25%"))
    }
}

impl WaveSpec {
    /// Resolves `maxConcurrent` for a wave of `cluster_count` clusters.
    pub(crate) fn resolve_max_concurrent(&self, cluster_count: usize) -> usize {
        match self.max_concurrent {
            None => cluster_count,
            Some(CountOrPercent::Count(count)) => count,
            Some(CountOrPercent::Percent(percent)) => (cluster_count * percent).div_ceil(100),
        }
    }

    /// Resolves `maxFailures` for a wave of `cluster_count` clusters.
    pub(crate) fn resolve_max_failures(&self, cluster_count: usize) -> usize {
        match self.max_failures {
            None => 0,
            Some(CountOrPercent::Count(count)) => count,
            Some(CountOrPercent::Percent(percent)) => cluster_count * percent / 100,
        }
    }

    /// Validates this wave, which is `waves[index]`.
    fn validate_fields(&self, waves: &[WaveSpec], index: usize) -> Vec<FieldError> {
        let path = format!("spec.waves[{index}]");
        let is_last = index + 1 == waves.len();
        let affinity_errors = self.clusters.iter().flat_map(|affinity| {
            selector::validate_affinity(affinity, &format!("{path}.clusters"))
        });
        let window_errors = self.windows.iter().enumerate().flat_map(|(index, window)| {
            window.validate_fields(&format!("{path}.windows[{index}]"))
        });
        let selects_all = self
            .clusters
            .as_ref()
            .is_none_or(|affinity| *affinity == ClusterAffinity::default());
        let checks = [
            (
                "name",
                self.name.is_empty() || !selector::is_valid_label_value(&self.name),
                "must be ASCII letters, digits and dashes, such as eu-2",
            ),
            (
                "name",
                waves[..index].iter().any(|wave| wave.name == self.name),
                "duplicates the name of an earlier wave",
            ),
            (
                "clusters",
                selects_all && !is_last,
                "selects every cluster, which is allowed only in the last wave",
            ),
            (
                "soak",
                self.soak.is_some_and(|soak| soak.is_negative()),
                "must not be negative",
            ),
            (
                "maxConcurrent",
                self.resolve_max_concurrent(1) == 0,
                "must be greater than zero",
            ),
        ];
        checks
            .into_iter()
            .filter(|(_, is_invalid, _)| *is_invalid)
            .map(|(field, _, message)| FieldError::new(format!("{path}.{field}"), message))
            .chain(affinity_errors)
            .chain(window_errors)
            .collect()
    }
}

impl RolloutPolicySpec {
    /// Decodes and validates the spec of a RolloutPolicy or a ClusterRolloutPolicy.
    pub(crate) fn from_object(object: &Value) -> Result<Self, ValidationErrors> {
        let spec: Self = decode_field_strictly(object, "spec")?;
        let mut errors =
            selector::validate_resource_selectors(&spec.resource_selectors, object.namespace());
        if spec.resource_selectors.is_empty() {
            errors.push(FieldError::new(
                "spec.resourceSelectors",
                "requires at least one selector",
            ));
        }
        if !(1..=MAX_WAVE_COUNT).contains(&spec.waves.len()) {
            errors.push(FieldError::new(
                "spec.waves",
                format!("requires from 1 to {MAX_WAVE_COUNT} waves"),
            ));
        }
        if !spec.get_progress_deadline().is_positive() {
            errors.push(FieldError::new(
                "spec.progressDeadline",
                "must be greater than zero",
            ));
        }
        for (index, wave) in spec.waves.iter().enumerate().take(MAX_WAVE_COUNT) {
            errors.extend(wave.validate_fields(&spec.waves, index));
        }
        ValidationErrors::ensure_empty(errors).map(|()| spec)
    }

    /// Returns `progressDeadline`, or its default.
    pub(crate) fn get_progress_deadline(&self) -> SignedDuration {
        self.progress_deadline
            .unwrap_or(SignedDuration::from_mins(10))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn decode_spec(waves: Value) -> Result<RolloutPolicySpec, String> {
        let selectors = json!([{"apiVersion": "apps/v1", "kind": "Deployment"}]);
        let spec = json!({"resourceSelectors": selectors, "waves": waves});
        RolloutPolicySpec::from_object(&json!({"spec": spec})).map_err(|errors| errors.to_string())
    }

    #[test]
    fn wave_percentages_round_concurrency_up_and_failures_down() {
        let spec = decode_spec(
            json!([{"name": "all", "maxConcurrent": "25%", "maxFailures": "25%", "soak": "1h30m"}]),
        );
        let wave = &spec.unwrap().waves[0];
        assert_eq!(
            [1, 4, 5].map(|size| (
                wave.resolve_max_concurrent(size),
                wave.resolve_max_failures(size)
            )),
            [(1, 0), (1, 1), (2, 1)]
        );
        assert_eq!(wave.soak, Some(SignedDuration::from_mins(90)));
    }

    #[test]
    fn validation_error_names_invalid_wave_field() {
        let window = |field: &str, value: Value| {
            let mut window = json!({"start": "22:00", "end": "04:00", "timeZone": "UTC"});
            window[field] = value;
            json!([{"name": "a", "windows": [window]}])
        };
        for (waves, expected) in [
            (json!([]), "spec.waves: requires from 1"),
            (
                json!([{"name": "a", "soke": "1m"}]),
                "spec.waves[0].soke: unknown field",
            ),
            (
                json!([{"name": "a", "soak": "soon"}]),
                "spec.waves[0].soak: ",
            ),
            (
                json!([{"name": "a", "soak": "-1m"}]),
                "spec.waves[0].soak: must not be negative",
            ),
            (
                json!([{"name": "a", "maxConcurrent": "0%"}]),
                "spec.waves[0].maxConcurrent: must be greater",
            ),
            (
                json!([{"name": "a", "maxFailures": "150%"}]),
                "spec.waves[0].maxFailures: expected an integer",
            ),
            (
                json!([{"name": "a"}, {"name": "b"}]),
                "spec.waves[0].clusters: selects every cluster",
            ),
            (
                json!([{"name": "a", "clusters": {"exclude": ["x"]}}, {"name": "a"}]),
                "spec.waves[1].name: duplicates the name of an earlier wave",
            ),
            (
                window("timeZone", json!("Mars/Olympus")),
                "spec.waves[0].windows[0].timeZone: ",
            ),
            (
                window("start", json!("25:00")),
                "spec.waves[0].windows[0].start: ",
            ),
            (
                window("days", json!(["Caturday"])),
                "spec.waves[0].windows[0].days: ",
            ),
        ] {
            let error = decode_spec(waves).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
