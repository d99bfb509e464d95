//! Reads the pods and metrics of one namespace from the members, with no adapter in between.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Instant;

use crate::api::POD;
use crate::api::autoscaling::{CustomMetric, MetricType, ResourceMetric};
use crate::api::quantity::Quantity;
use crate::api::selector::{LabelSelector, format_label_selector, matches_labels};
use crate::federation::autoscaler::{MemberSamples, MetricSample, PodState};
use crate::propagation::interpreter::ResourceList;
use crate::runtime::client::{ApiRequest, Client, Error, ListQuery};
use crate::runtime::reflector::Reflector;

/// A slower member counts as missing for one decision.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// A watch of one namespace's pods on one member.
#[derive(Clone)]
pub(super) struct PodWatch {
    pub(super) client_id: u64,
    client: Client,
    namespace: String,
    pods: Reflector<Arc<PodState>>,
}

#[derive(Deserialize)]
struct MetricList<T> {
    items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NamedObject {
    name: String,
}

#[derive(Deserialize)]
struct PodMetrics {
    metadata: NamedObject,
    timestamp: Option<Timestamp>,
    window: Option<SignedDuration>,
    containers: Option<Vec<ContainerMetrics>>,
}

#[derive(Deserialize)]
struct ContainerMetrics {
    name: String,
    usage: ResourceList,
}

/// An item of the custom or the external metrics API.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct MetricValue {
    #[serde(default)]
    described_object: NamedObject,
    metric_labels: Option<BTreeMap<String, String>>,
    value: Quantity,
}

/// The pods and resource metrics of one namespace on one member, for one round of decisions.
pub(super) struct MemberSnapshot {
    watch: PodWatch,
    /// Each pod is under every label that it has.
    pods_by_label: HashMap<(String, String), Vec<Arc<PodState>>>,
    pods: Vec<Arc<PodState>>,
    /// By pod name.
    resource_metrics: Result<HashMap<String, PodMetrics>, String>,
    has_custom_timeout: AtomicBool,
    has_external_timeout: AtomicBool,
}

impl PodWatch {
    pub(super) fn new((client_id, client): (u64, Client), namespace: &str) -> Self {
        let query = ListQuery {
            namespace: namespace.to_owned(),
            ..ListQuery::new(POD)
        };
        let pods = Reflector::watch_projections(&client, vec![query], |pod| {
            Arc::new(PodState::from_pod(&pod))
        });
        Self {
            client_id,
            client,
            namespace: namespace.to_owned(),
            pods,
        }
    }

    /// The error is the cause.
    pub(super) async fn take_snapshot(
        mut self,
        needs_resource_metrics: bool,
    ) -> Result<MemberSnapshot, String> {
        if tokio::time::timeout(READ_TIMEOUT, self.pods.wait_until_listed())
            .await
            .is_err()
        {
            let cause = self.pods.read_store().error.clone();
            return Err(format!(
                "cannot list pods: {}",
                cause.as_deref().unwrap_or("timed out")
            ));
        }
        let mut resource_metrics = Ok(HashMap::new());
        if needs_resource_metrics {
            let request = ApiRequest::get(format!(
                "/apis/metrics.k8s.io/v1beta1/namespaces/{}/pods",
                self.namespace
            ));
            let items = self.list_metrics::<PodMetrics>(request).await;
            resource_metrics =
                (items.map_err(|error| format!("metrics.k8s.io: {error}"))).map(|items| {
                    items
                        .into_iter()
                        .map(|item| (item.metadata.name.clone(), item))
                        .collect()
                });
        }
        let pods = self.pods.list_values();
        let mut pods_by_label: HashMap<_, Vec<_>> = HashMap::new();
        for pod in &pods {
            for (key, value) in &pod.labels {
                let label = (key.clone(), value.as_str().unwrap_or_default().to_owned());
                pods_by_label.entry(label).or_default().push(pod.clone());
            }
        }
        Ok(MemberSnapshot {
            watch: self,
            pods_by_label,
            pods,
            resource_metrics,
            has_custom_timeout: AtomicBool::new(false),
            has_external_timeout: AtomicBool::new(false),
        })
    }

    async fn list_metrics<T: DeserializeOwned>(
        &self,
        request: ApiRequest,
    ) -> Result<Vec<T>, Error> {
        let list: MetricList<T> = self
            .client
            .request_json(request.with_timeout(READ_TIMEOUT))
            .await?;
        Ok(list.items.unwrap_or_default())
    }
}

impl MemberSnapshot {
    pub(super) fn select_pods(&self, selector: &LabelSelector) -> Vec<&PodState> {
        let candidates = (selector.match_labels.iter())
            .map(|(key, value)| {
                self.pods_by_label
                    .get(&(key.clone(), value.clone()))
                    .map_or(&[][..], Vec::as_slice)
            })
            .min_by_key(|pods| pods.len())
            .unwrap_or(&self.pods);
        (candidates.iter().map(Arc::as_ref))
            .filter(|pod| matches_labels(selector, &pod.labels))
            .collect()
    }

    /// A pod has a sample only if every container that the metric covers has a value.
    pub(super) fn read_resource_samples(
        &self,
        metric: &ResourceMetric,
        pods: &[&PodState],
    ) -> MemberSamples {
        let metrics_by_pod = self.resource_metrics.as_ref().map_err(String::clone)?;
        let read_sample = |pod: &&PodState| {
            let metrics = metrics_by_pod.get(&pod.name)?;
            let value = (metrics.containers.iter().flatten())
                .filter(|container| {
                    metric.container.is_empty() || container.name == metric.container
                })
                .map(|container| {
                    container
                        .usage
                        .get(&metric.name)
                        .map(|usage| usage.to_f64())
                })
                .reduce(|sum, usage| Some(sum? + usage?))??;
            let window_start = metrics
                .timestamp
                .and_then(|time| time.checked_sub(metrics.window.unwrap_or_default()).ok());
            Some((
                pod.name.clone(),
                MetricSample {
                    value,
                    window_start,
                },
            ))
        };
        Ok(pods.iter().filter_map(read_sample).collect())
    }

    /// After one timeout, the API is skipped for the rest of the round. Otherwise each autoscaler
    /// would wait for it in turn, and delay those that do not use this member.
    pub(super) async fn read_custom_samples(
        &self,
        type_: MetricType,
        source: &CustomMetric,
        pod_selector: &LabelSelector,
    ) -> MemberSamples {
        let (api_group, has_timeout) = match type_ {
            MetricType::External => ("external.metrics.k8s.io", &self.has_external_timeout),
            _ => ("custom.metrics.k8s.io", &self.has_custom_timeout),
        };
        if !has_timeout.load(Ordering::Relaxed) {
            let deadline = Instant::now() + READ_TIMEOUT;
            let request = self.request_custom_samples(type_, source, pod_selector);
            match tokio::time::timeout_at(deadline, request).await {
                Ok(result) if result.is_ok() || Instant::now() < deadline => return result,
                _ => has_timeout.store(true, Ordering::Relaxed),
            }
        }
        Err(format!("{api_group}: no response within {READ_TIMEOUT:?}"))
    }

    async fn request_custom_samples(
        &self,
        type_: MetricType,
        source: &CustomMetric,
        pod_selector: &LabelSelector,
    ) -> MemberSamples {
        let watch = &self.watch;
        let encode = |segment: &str| utf8_percent_encode(segment, NON_ALPHANUMERIC).to_string();
        let (namespace, name) = (&watch.namespace, encode(&source.metric.name));
        let series_selector = source
            .metric
            .selector
            .as_ref()
            .map(format_label_selector)
            .unwrap_or_default();
        let items = if type_ == MetricType::External {
            let path =
                format!("/apis/external.metrics.k8s.io/v1beta1/namespaces/{namespace}/{name}");
            let items = watch
                .list_metrics(ApiRequest::get(path).with_param("labelSelector", &series_selector))
                .await;
            items.map_err(|error| format!("external.metrics.k8s.io: {error}"))?
        } else {
            let (subject, object_selector) = match &source.described_object {
                None => ("pods/*".to_owned(), format_label_selector(pod_selector)),
                // As in Kubernetes, only the autoscaler's own namespace can be described.
                Some(object) if object.kind == "Namespace" => ("metrics".to_owned(), String::new()),
                Some(object) => {
                    let resource = watch
                        .client
                        .discover_resource(&object.api_version, &object.kind)
                        .await;
                    let resource = (resource.map_err(|error| error.to_string())?)
                        .ok_or_else(|| format!("the member does not serve {}", object.kind))?;
                    (
                        format!(
                            "{}/{}",
                            resource.format_qualified_plural(),
                            encode(&object.name)
                        ),
                        String::new(),
                    )
                }
            };
            let read_version = |version: &str| {
                let path = format!(
                    "/apis/custom.metrics.k8s.io/{version}/namespaces/{namespace}/{subject}/{name}"
                );
                let request = ApiRequest::get(path).with_param("labelSelector", &object_selector);
                watch.list_metrics(request.with_param("metricLabelSelector", &series_selector))
            };
            // An adapter can be registered at either version.
            let items = match read_version("v1beta2").await {
                Err(error) if error.is_not_found() => read_version("v1beta1").await,
                result => result,
            };
            items.map_err(|error| format!("custom.metrics.k8s.io: {error}"))?
        };
        let mut samples = BTreeMap::<String, MetricSample>::new();
        for MetricValue {
            described_object,
            metric_labels,
            value,
        } in items
        {
            let series = match type_ {
                MetricType::External => {
                    Value::from_iter(metric_labels.unwrap_or_default()).to_string()
                }
                _ => described_object.name,
            };
            samples.entry(series).or_default().value += value.to_f64();
        }
        Ok(samples)
    }
}
