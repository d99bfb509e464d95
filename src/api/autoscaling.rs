//! FederatedHPA: scales a template by metrics from all its members. The fields are those of
//! Kubernetes' autoscaling/v2.

pub(crate) mod cron;

use std::ops::RangeInclusive;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::condition::Condition;
use super::object::ObjectKey;
use super::quantity::Quantity;
use super::selector::{self, LabelSelector};
use super::{FieldError, KnownResource, ValidationErrors, decode_field_strictly, is_default};

const API_VERSION: &str = "autoscaling.karmada.io/v1alpha1";
/// Scales a template by metrics.
pub(crate) const FEDERATED_HPA: KnownResource =
    KnownResource::new_namespaced(API_VERSION, "FederatedHPA", "federatedhpas");
/// Scales a template, or changes the bounds of a FederatedHPA, on a schedule.
pub(crate) const CRON_FEDERATED_HPA: KnownResource =
    KnownResource::new_namespaced(API_VERSION, "CronFederatedHPA", "cronfederatedhpas");
/// The field manager of a replica count that either kind has set.
pub(crate) const AUTOSCALER_FIELD_MANAGER: &str = "pennant-autoscaler";
pub(crate) const MAX_STABILIZATION_SECONDS: i32 = 3600;
const MAX_METRIC_COUNT: usize = 32;
const MAX_POLICY_PERIOD_SECONDS: i32 = 1800;

/// The template to scale, its bounds and its metrics.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AutoscalerSpec {
    /// A template in the same namespace, whose kind has a scale subresource.
    pub(crate) scale_target_ref: ScaleTargetRef,
    /// The lowest replica count. The default is 1.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 1))]
    pub(crate) min_replicas: Option<i32>,
    /// The highest replica count.
    #[schemars(range(min = 1))]
    pub(crate) max_replicas: i32,
    /// The metric that needs the most replicas decides. The default is 80% of the CPU requests.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) metrics: Vec<MetricSpec>,
    /// Limits on the rate of scaling.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) behavior: Option<ScalingBehavior>,
}

/// An object in the same namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ScaleTargetRef {
    /// The API group and version.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) api_version: String,
    /// The kind.
    pub(crate) kind: String,
    /// The name.
    pub(crate) name: String,
}

impl ScaleTargetRef {
    pub(crate) fn to_key(&self, namespace: &str) -> ObjectKey {
        ObjectKey::new(&self.api_version, &self.kind, namespace, &self.name)
    }

    fn validate_fields(&self, field: &str, errors: &mut Vec<FieldError>) {
        for (name, value) in [("apiVersion", &self.api_version), ("kind", &self.kind)] {
            if value.is_empty() {
                errors.push(FieldError::new(format!("{field}.{name}"), "is required"));
            }
        }
        validate_path_segment(&format!("{field}.name"), &self.name, errors);
    }
}

/// One metric. Only the field that `type` names is set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct MetricSpec {
    /// The kind of metric.
    #[serde(rename = "type")]
    pub(crate) type_: MetricType,
    /// The CPU or memory use of each pod.
    #[serde(default, skip_serializing_if = "is_default")]
    resource: Option<ResourceMetric>,
    /// The CPU or memory use of one container of each pod.
    #[serde(default, skip_serializing_if = "is_default")]
    container_resource: Option<ResourceMetric>,
    /// A custom metric of each pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pods: Option<CustomMetric>,
    /// A custom metric of one object, summed over the members.
    #[serde(default, skip_serializing_if = "is_default")]
    object: Option<CustomMetric>,
    /// An external metric. A series that several members report counts once.
    #[serde(default, skip_serializing_if = "is_default")]
    external: Option<CustomMetric>,
}

/// The kind of a metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum MetricType {
    Resource,
    ContainerResource,
    Pods,
    Object,
    External,
}

impl MetricType {
    /// The field of a metric's spec and status that holds a metric of this type.
    pub(crate) fn get_field_name(self) -> &'static str {
        match self {
            Self::Resource => "resource",
            Self::ContainerResource => "containerResource",
            Self::Pods => "pods",
            Self::Object => "object",
            Self::External => "external",
        }
    }

    fn list_target_types(self) -> &'static [TargetType] {
        match self {
            Self::Resource | Self::ContainerResource => {
                &[TargetType::Utilization, TargetType::AverageValue]
            }
            Self::Pods => &[TargetType::AverageValue],
            Self::Object | Self::External => &[TargetType::Value, TargetType::AverageValue],
        }
    }
}

/// A metric of the resource metrics API.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ResourceMetric {
    /// cpu or memory.
    pub(crate) name: String,
    /// For ContainerResource: the container's name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) container: String,
    /// The value to maintain.
    pub(crate) target: MetricTarget,
}

/// A metric of the custom or external metrics API.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CustomMetric {
    /// The metric's name and series.
    pub(crate) metric: MetricIdentifier,
    /// For Object: the object that the metric describes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) described_object: Option<ScaleTargetRef>,
    /// The value to maintain.
    pub(crate) target: MetricTarget,
}

/// The name of a metric, and a selector of its series.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct MetricIdentifier {
    /// The metric's name.
    pub(crate) name: String,
    /// Selects series by label.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) selector: Option<LabelSelector>,
}

/// The value to maintain. If the field that `type` names is not set, the one that is set is used.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct MetricTarget {
    /// Utilization, Value or AverageValue.
    #[serde(rename = "type")]
    pub(crate) type_: TargetType,
    /// The metric's total.
    #[serde(default, skip_serializing_if = "is_default")]
    value: Option<Quantity>,
    /// The value for each pod.
    #[serde(default, skip_serializing_if = "is_default")]
    average_value: Option<Quantity>,
    /// A percentage of the pods' requests.
    #[serde(default, skip_serializing_if = "is_default")]
    average_utilization: Option<i32>,
}

/// How a target is expressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum TargetType {
    Utilization,
    Value,
    AverageValue,
}

impl TargetType {
    /// The field of a target, and of a current value, that holds a value of this type.
    pub(crate) fn get_field_name(self) -> &'static str {
        match self {
            Self::Utilization => "averageUtilization",
            Self::Value => "value",
            Self::AverageValue => "averageValue",
        }
    }
}

impl MetricTarget {
    /// The value of the field that `type` names; 0 if it is not set.
    pub(crate) fn get_value(&self) -> f64 {
        self.get_field(self.type_).unwrap_or_default()
    }

    fn get_field(&self, type_: TargetType) -> Option<f64> {
        match type_ {
            TargetType::Utilization => self.average_utilization.map(f64::from),
            TargetType::Value => self.value.map(Quantity::to_f64),
            TargetType::AverageValue => self.average_value.map(Quantity::to_f64),
        }
    }
}

/// The source of a valid [`MetricSpec`].
#[derive(Clone, Copy)]
pub(crate) enum MetricSource<'a> {
    Resource(&'a ResourceMetric),
    Custom(&'a CustomMetric),
}

impl MetricSpec {
    /// `None` if the field that `type` names is not set.
    pub(crate) fn get_source(&self) -> Option<MetricSource<'_>> {
        match self.type_ {
            MetricType::Resource => self.resource.as_ref().map(MetricSource::Resource),
            MetricType::ContainerResource => {
                self.container_resource.as_ref().map(MetricSource::Resource)
            }
            MetricType::Pods => self.pods.as_ref().map(MetricSource::Custom),
            MetricType::Object => self.object.as_ref().map(MetricSource::Custom),
            MetricType::External => self.external.as_ref().map(MetricSource::Custom),
        }
    }

    /// Completes what autoscaling/v2 leaves optional: its controller reads the target field that is
    /// set, whatever `type` says, and a `describedObject` without `apiVersion` has a core kind.
    fn normalize_fields(&mut self) {
        let allowed_types = self.type_.list_target_types();
        let resource_targets = [&mut self.resource, &mut self.container_resource]
            .into_iter()
            .flatten()
            .map(|metric| &mut metric.target);
        let mut targets: Vec<_> = resource_targets.collect();
        for metric in [&mut self.pods, &mut self.object, &mut self.external]
            .into_iter()
            .flatten()
        {
            if let Some(object) = &mut metric.described_object
                && object.api_version.is_empty()
            {
                object.api_version = "v1".to_owned();
            }
            targets.push(&mut metric.target);
        }
        for target in targets {
            let effective_type = (std::iter::once(&target.type_).chain(allowed_types).copied())
                .find(|type_| allowed_types.contains(type_) && target.get_field(*type_).is_some());
            target.type_ = effective_type.unwrap_or(target.type_);
        }
    }

    fn build_default() -> Self {
        let target = MetricTarget {
            type_: TargetType::Utilization,
            value: None,
            average_value: None,
            average_utilization: Some(80),
        };
        Self {
            type_: MetricType::Resource,
            resource: Some(ResourceMetric {
                name: "cpu".into(),
                container: String::new(),
                target,
            }),
            container_resource: None,
            pods: None,
            object: None,
            external: None,
        }
    }

    fn validate_fields(&self, field: &str, errors: &mut Vec<FieldError>) {
        let name = self.type_.get_field_name();
        let source_count = [&self.resource, &self.container_resource]
            .into_iter()
            .flatten()
            .count()
            + [&self.pods, &self.object, &self.external]
                .into_iter()
                .flatten()
                .count();
        let Some(source) = self.get_source().filter(|_| source_count == 1) else {
            let message = format!(
                "must set {name}, and no other metric, since type is {:?}",
                self.type_
            );
            return errors.push(FieldError::new(field, message));
        };
        let field = format!("{field}.{name}");
        let (target, exclusive_field, is_set, owner_type) = match source {
            MetricSource::Resource(metric) => {
                validate_path_segment(&format!("{field}.name"), &metric.name, errors);
                (
                    &metric.target,
                    "container",
                    !metric.container.is_empty(),
                    MetricType::ContainerResource,
                )
            }
            MetricSource::Custom(CustomMetric {
                metric,
                described_object,
                target,
            }) => {
                validate_path_segment(&format!("{field}.metric.name"), &metric.name, errors);
                if let Some(labels) = &metric.selector {
                    errors.extend(selector::validate_label_selector(
                        labels,
                        &format!("{field}.metric.selector"),
                    ));
                }
                if let Some(object) = described_object {
                    object.validate_fields(&format!("{field}.describedObject"), errors);
                }
                (
                    target,
                    "describedObject",
                    described_object.is_some(),
                    MetricType::Object,
                )
            }
        };
        if is_set != (self.type_ == owner_type) {
            let message =
                format!("is required for the type {owner_type:?}, and allowed for no other");
            errors.push(FieldError::new(
                format!("{field}.{exclusive_field}"),
                message,
            ));
        }
        let allowed_types = self.type_.list_target_types();
        if !allowed_types.contains(&target.type_) {
            let message = format!("must be one of {allowed_types:?}");
            errors.push(FieldError::new(format!("{field}.target.type"), message));
        } else if target.get_value() <= 0.0 {
            let field = format!("{field}.target.{}", target.type_.get_field_name());
            errors.push(FieldError::new(field, "is required, and must be positive"));
        }
    }
}

/// A name that becomes part of a URL must not be able to leave its namespace.
fn validate_path_segment(field: &str, name: &str, errors: &mut Vec<FieldError>) {
    if ["", ".", ".."].contains(&name) || name.contains(['/', '%']) {
        errors.push(FieldError::new(field, "must be a name without / or %"));
    }
}

/// Limits on the rate of scaling.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ScalingBehavior {
    /// By default, 100% or 4 pods in 15 s, whichever is more, with no stabilization.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) scale_up: ScalingRules,
    /// By default, unlimited, after 300 s of stabilization.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) scale_down: ScalingRules,
}

/// The limits for one direction of scaling.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ScalingRules {
    /// The time for which every recommendation must have been in this direction.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) stabilization_window_seconds: Option<i32>,
    /// Max uses the policy that allows the largest change, and Min the smallest.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) select_policy: PolicySelection,
    /// The allowed changes.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) policies: Vec<ScalingPolicy>,
    /// The relative deviation from the target that causes no scaling. The default is 0.1.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) tolerance: Option<Quantity>,
}

/// Which of several policies applies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum PolicySelection {
    #[default]
    Max,
    Min,
    Disabled,
}

/// The largest change within a period.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ScalingPolicy {
    /// The unit of `value`.
    #[serde(rename = "type")]
    pub(crate) type_: ScalingUnit,
    /// The largest change.
    pub(crate) value: i32,
    /// The period, from 1 to 1800 s.
    pub(crate) period_seconds: i32,
}

/// The unit of a scaling policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum ScalingUnit {
    Pods,
    Percent,
}

impl ScalingRules {
    fn validate_fields(&self, field: &str, errors: &mut Vec<FieldError>) {
        let window = self.stabilization_window_seconds.unwrap_or_default();
        let window_field = format!("{field}.stabilizationWindowSeconds");
        validate_range(window_field, window, 0..=MAX_STABILIZATION_SECONDS, errors);
        if self.tolerance.unwrap_or_default() < Quantity::default() {
            errors.push(FieldError::new(
                format!("{field}.tolerance"),
                "must not be negative",
            ));
        }
        for (index, policy) in self.policies.iter().enumerate() {
            let field = format!("{field}.policies[{index}]");
            validate_range(format!("{field}.value"), policy.value, 1..=i32::MAX, errors);
            let periods = 1..=MAX_POLICY_PERIOD_SECONDS;
            validate_range(
                format!("{field}.periodSeconds"),
                policy.period_seconds,
                periods,
                errors,
            );
        }
    }
}

fn validate_range(
    field: impl Into<String>,
    value: i32,
    range: RangeInclusive<i32>,
    errors: &mut Vec<FieldError>,
) {
    if value < *range.start() {
        errors.push(FieldError::new(
            field,
            format!("must be at least {}", range.start()),
        ));
    } else if value > *range.end() {
        errors.push(FieldError::new(
            field,
            format!("must be at most {}", range.end()),
        ));
    }
}

impl AutoscalerSpec {
    /// The replica counts from `minReplicas` to `maxReplicas`.
    pub(crate) fn get_replica_range(&self) -> RangeInclusive<i64> {
        self.min_replicas.unwrap_or(1).into()..=self.max_replicas.into()
    }

    /// Decodes and validates the spec of a FederatedHPA, and adds the default metric.
    pub(crate) fn from_object(object: &Value) -> Result<Self, ValidationErrors> {
        let mut spec: Self = decode_field_strictly(object, "spec")?;
        let mut errors = Vec::new();
        spec.scale_target_ref
            .validate_fields("spec.scaleTargetRef", &mut errors);
        let min_replicas = spec.min_replicas.unwrap_or(1);
        validate_range("spec.minReplicas", min_replicas, 1..=i32::MAX, &mut errors);
        validate_range(
            "spec.maxReplicas",
            spec.max_replicas,
            min_replicas..=i32::MAX,
            &mut errors,
        );
        if spec.metrics.len() > MAX_METRIC_COUNT {
            let message = format!("must have at most {MAX_METRIC_COUNT} items");
            errors.push(FieldError::new("spec.metrics", message));
        }
        for (index, metric) in spec.metrics.iter_mut().enumerate() {
            metric.normalize_fields();
            metric.validate_fields(&format!("spec.metrics[{index}]"), &mut errors);
        }
        if let Some(behavior) = &spec.behavior {
            behavior
                .scale_up
                .validate_fields("spec.behavior.scaleUp", &mut errors);
            behavior
                .scale_down
                .validate_fields("spec.behavior.scaleDown", &mut errors);
        }
        if spec.metrics.is_empty() {
            spec.metrics.push(MetricSpec::build_default());
        }
        ValidationErrors::ensure_empty(errors).map(|()| spec)
    }
}

/// The last decision of an autoscaler.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct AutoscalerStatus {
    /// The generation of the spec that the decision used.
    pub(crate) observed_generation: i64,
    /// The time at which the autoscaler last changed the replica count.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) last_scale_time: Option<Timestamp>,
    /// The template's replica count before the decision.
    pub(crate) current_replicas: i64,
    /// The template's replica count after the decision.
    pub(crate) desired_replicas: i64,
    /// The value of each metric that could be read.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) current_metrics: Vec<Value>,
    /// AbleToScale, ScalingActive and ScalingLimited.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) conditions: Vec<Condition>,
}
