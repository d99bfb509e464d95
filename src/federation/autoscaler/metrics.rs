//! The replica count that one metric recommends.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{MemberObservation, MetricSample, PodState};
use crate::api::autoscaling::{
    AutoscalerSpec, MetricSource, MetricTarget, MetricType, ResourceMetric, ScalingRules,
    TargetType,
};
use crate::api::quantity::Quantity;

const DEFAULT_TOLERANCE: f64 = 0.1;
/// CPU samples from this long after a pod's start count only once it is ready.
const CPU_INITIALIZATION_PERIOD: SignedDuration = SignedDuration::from_mins(5);
/// A pod that has been unready since this soon after its start has never been ready.
const INITIAL_READINESS_DELAY: SignedDuration = SignedDuration::from_secs(30);

/// One metric of a spec, and what the members reported.
pub(super) struct MetricInput<'a> {
    pub(super) spec: &'a AutoscalerSpec,
    pub(super) index: usize,
    pub(super) current_replicas: i64,
    pub(super) members: &'a [MemberObservation<'a>],
    pub(super) now: Timestamp,
}

/// A member that reported the metric, and its samples.
type Report<'a> = (
    &'a MemberObservation<'a>,
    &'a BTreeMap<String, MetricSample>,
);

/// The number of pods that the reporting members need. `None` is no change.
struct PodDemand {
    pod_count: Option<f64>,
    /// The value for status, in the unit of the target.
    current_value: f64,
}

/// The sums over a set of pods.
#[derive(Clone, Copy, Default)]
struct PodTotals {
    count: f64,
    /// The use at which these pods are exactly at the target.
    target_usage: f64,
}

impl<'a> MetricInput<'a> {
    /// Returns the recommended replica count and the metric's status. Adds to `errors` each value
    /// that is missing.
    pub(super) fn evaluate_metric(&self, errors: &mut Vec<String>) -> Option<(i64, Value)> {
        let metric = &self.spec.metrics[self.index];
        let source = metric.get_source()?;
        let (name, target, resource, mut status) = match source {
            MetricSource::Resource(source) => {
                (&source.name, &source.target, Some(source), json!(source))
            }
            MetricSource::Custom(source) => {
                (&source.metric.name, &source.target, None, json!(source))
            }
        };
        let is_per_pod = !matches!(metric.type_, MetricType::Object | MetricType::External);
        let mut reports = Vec::new();
        let mut missing_replicas = 0;
        for member in self.members {
            let is_running = |pod: &&PodState| !pod.is_ignored && !pod.is_pending;
            let cause = match &member.samples[self.index] {
                Err(cause) => cause,
                Ok(samples) if !is_per_pod && samples.is_empty() => {
                    "the metrics API returned no value"
                }
                Ok(samples)
                    if is_per_pod
                        && member.pods.iter().any(is_running)
                        && !member
                            .pods
                            .iter()
                            .any(|pod| samples.contains_key(&pod.name)) =>
                {
                    "the metrics API returned no value for any pod"
                }
                Ok(_) if is_per_pod && member.pods.iter().all(|pod| pod.is_ignored) => {
                    "the cluster has no pod of the template"
                }
                Ok(samples) => {
                    reports.push((member, samples));
                    continue;
                }
            };
            errors.push(format!(
                "metric {name} on cluster {}: {cause}",
                member.cluster
            ));
            missing_replicas += member.assigned_replicas.unwrap_or_default();
        }
        if reports.is_empty() {
            return None;
        }
        // A duplicated template's replica count is that of each member.
        let is_divided = self
            .members
            .iter()
            .any(|member| member.assigned_replicas.is_some());
        let is_shared_metric =
            metric.type_ == MetricType::External && target.type_ == TargetType::AverageValue;
        let (member_count, missing_replicas) = if is_shared_metric {
            (self.members.len(), 0)
        } else {
            (reports.len(), missing_replicas)
        };
        let copy_count = if is_divided { 1.0 } else { member_count as f64 };
        let current_pods = (self.current_replicas - missing_replicas).max(1) as f64 * copy_count;
        let demand = if is_per_pod {
            self.compute_pod_demand(&reports, target, resource, current_pods)
                .map_err(|cause| errors.push(format!("metric {name}: {cause}")))
                .ok()?
        } else {
            self.compute_total_demand(&reports, target, metric.type_, current_pods)
        };
        let replicas = demand.pod_count.map_or(self.current_replicas, |pod_count| {
            // Binary rounding must not turn an exact multiple into one more replica.
            i64::from((pod_count / copy_count - 1e-9).ceil() as i32) + missing_replicas
        });
        let current_value = match target.type_ {
            TargetType::Utilization => json!((demand.current_value + 1e-9) as i32),
            _ => json!(Quantity::from_millis(
                (demand.current_value * 1000.0).round() as i128
            )),
        };
        status.as_object_mut()?.remove("target");
        status["current"] = json!({target.type_.get_field_name(): current_value});
        Some((
            replicas,
            json!({"type": metric.type_, metric.type_.get_field_name(): status}),
        ))
    }

    fn is_within_tolerance(&self, ratio: f64) -> bool {
        let behavior = self.spec.behavior.as_ref();
        let get_tolerance = |rules: Option<&ScalingRules>| {
            rules
                .and_then(|rules| rules.tolerance)
                .map_or(DEFAULT_TOLERANCE, Quantity::to_f64)
        };
        let down = get_tolerance(behavior.map(|behavior| &behavior.scale_down));
        let up = get_tolerance(behavior.map(|behavior| &behavior.scale_up));
        (1.0 - down - 1e-9..=1.0 + up + 1e-9).contains(&ratio)
    }

    /// For a metric with one value for each pod. Pods without a usable sample count in the way that
    /// dampens the change.
    fn compute_pod_demand(
        &self,
        reports: &[Report<'_>],
        target: &MetricTarget,
        resource: Option<&ResourceMetric>,
        current_pods: f64,
    ) -> Result<PodDemand, String> {
        let utilized_resource = resource.filter(|_| target.type_ == TargetType::Utilization);
        let is_cpu = resource.is_some_and(|resource| resource.name == "cpu");
        let [mut ready, mut unready, mut missing] = [PodTotals::default(); 3];
        let mut usage = 0.0;
        for (member, samples) in reports {
            for pod in member.pods.iter().filter(|pod| !pod.is_ignored) {
                let totals = match samples.get(&pod.name) {
                    _ if pod.is_pending => &mut unready,
                    None => &mut missing,
                    Some(sample) if is_cpu && pod.is_initializing(sample, self.now) => &mut unready,
                    Some(sample) => {
                        usage += sample.value;
                        &mut ready
                    }
                };
                totals.count += 1.0;
                totals.target_usage += match utilized_resource {
                    Some(resource) => pod.sum_requests(resource)? * target.get_value() / 100.0,
                    None => target.get_value(),
                };
            }
        }
        if ready.target_usage <= 0.0 {
            return Err("no ready pod has a value".to_owned());
        }
        let ratio = usage / ready.target_usage;
        let mut counted = ready;
        let mut add_pods = |pods: PodTotals| {
            counted.count += pods.count;
            counted.target_usage += pods.target_usage;
        };
        add_pods(missing);
        if ratio > 1.0 {
            add_pods(unready);
        } else {
            // A pod without a value is assumed to use its whole request, or else the target.
            let scale = utilized_resource.map_or(1.0, |_| (100.0 / target.get_value()).max(1.0));
            usage += missing.target_usage * scale;
        }
        let adjusted_ratio = usage / counted.target_usage;
        let pod_count = adjusted_ratio * counted.count;
        let is_reversed = (ratio > 1.0) != (adjusted_ratio > 1.0)
            || ((ratio > 1.0 || counted.count > ready.count)
                && (adjusted_ratio > 1.0) != (pod_count > current_pods));
        let is_unchanged = is_reversed || self.is_within_tolerance(adjusted_ratio);
        Ok(PodDemand {
            pod_count: (!is_unchanged).then_some(pod_count),
            current_value: ratio * target.get_value(),
        })
    }

    /// For an Object or External metric.
    fn compute_total_demand(
        &self,
        reports: &[Report<'_>],
        target: &MetricTarget,
        metric_type: MetricType,
        current_pods: f64,
    ) -> PodDemand {
        let mut series_values: BTreeMap<&str, f64> = BTreeMap::new();
        for (series, sample) in reports.iter().flat_map(|(_, samples)| *samples) {
            let value = series_values.entry(series).or_default();
            // Every member that can reach an external system reports the same series.
            *value = match metric_type {
                MetricType::External => value.max(sample.value),
                _ => *value + sample.value,
            };
        }
        let total: f64 = series_values.values().sum();
        let (current_value, base_pods) = if target.type_ == TargetType::AverageValue {
            (total / current_pods, current_pods)
        } else {
            let pods = reports.iter().flat_map(|(member, _)| &member.pods);
            (
                total,
                pods.filter(|pod| pod.is_ready && !pod.is_ignored).count() as f64,
            )
        };
        let ratio = current_value / target.get_value();
        let pod_count = ratio * base_pods;
        // With few ready pods, a metric above its target would otherwise scale down.
        let is_unchanged =
            self.is_within_tolerance(ratio) || (ratio > 1.0 && pod_count < current_pods);
        PodDemand {
            pod_count: (!is_unchanged).then_some(pod_count),
            current_value,
        }
    }
}

impl PodState {
    /// Whether `sample` may include the CPU use of the pod's start.
    fn is_initializing(&self, sample: &MetricSample, now: Timestamp) -> bool {
        let (Some(started_at), Some(changed_at)) = (self.started_at, self.readiness_changed_at)
        else {
            return true;
        };
        if now.duration_since(started_at) < CPU_INITIALIZATION_PERIOD {
            !self.is_ready || sample.window_start.is_some_and(|start| start < changed_at)
        } else {
            !self.is_ready && changed_at.duration_since(started_at) < INITIAL_READINESS_DELAY
        }
    }

    fn sum_requests(
        &self,
        ResourceMetric {
            name, container, ..
        }: &ResourceMetric,
    ) -> Result<f64, String> {
        if let Some(request) = self.pod_requests.get(name).filter(|_| container.is_empty()) {
            return Ok(request.to_f64());
        }
        (self.container_requests.iter())
            .filter(|(other, _)| container.is_empty() || other == container)
            .map(|(container, requests)| {
                let build_error = || {
                    format!(
                        "container {container} of pod {} has no request for {name}",
                        self.name
                    )
                };
                requests
                    .get(name)
                    .map(|request| request.to_f64())
                    .ok_or_else(build_error)
            })
            .sum()
    }
}
