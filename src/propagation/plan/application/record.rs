//! The release record: a ConfigMap on each member that names the chart, and in whose hash
//! annotation the member controller stores the progress of the hooks.

use serde_json::{Value, json};

use crate::api;
use crate::api::object::{ObjectExt, ObjectKey, set_metadata_entry};
use crate::propagation::plan::RenderedManifest;

/// Annotation on an application: the comma-separated members that already run the release, and on
/// which the first revision runs no hook.
pub(crate) const ADOPTED_CLUSTERS_ANNOTATION: &str = "pennant.dev/adopted-clusters";

/// The content of a release record.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ReleaseRecord {
    /// The chart's name. Empty for plain manifests.
    pub(crate) chart: String,
    /// The chart's version.
    pub(crate) chart_version: String,
    /// The chart's `appVersion`.
    pub(crate) app_version: String,
    /// The value of [`ADOPTED_CLUSTERS_ANNOTATION`].
    pub(crate) adopted_clusters: String,
}

impl ReleaseRecord {
    /// Whether `key` has the kind and name of the record of `application`.
    pub(crate) fn is_record_key(application: &ObjectKey, key: &ObjectKey) -> bool {
        api::CONFIG_MAP.matches_key(key)
            && key.name().strip_prefix(get_name_prefix(application)) == Some(application.name())
    }

    /// Reads the manifest that [`Self::to_object`] built.
    pub(crate) fn from_manifest(manifest: &RenderedManifest) -> Self {
        let object = manifest.parse_object();
        let get_entry = |key: &str| object["data"][key].as_str().unwrap_or_default().to_owned();
        let adopted_clusters = object.get_annotation(ADOPTED_CLUSTERS_ANNOTATION);
        Self {
            chart: get_entry("chart"),
            chart_version: get_entry("chartVersion"),
            app_version: get_entry("appVersion"),
            adopted_clusters: adopted_clusters.unwrap_or_default().to_owned(),
        }
    }

    /// Builds the record of `application` in the release's `namespace`.
    pub(crate) fn to_object(&self, application: &ObjectKey, namespace: &str) -> Value {
        let name = [get_name_prefix(application), application.name()].concat();
        let mut object = json!({
            "apiVersion": api::CONFIG_MAP.api_version,
            "kind": api::CONFIG_MAP.kind,
            "metadata": {"name": name, "namespace": namespace},
            "data": {
                "chart": self.chart,
                "chartVersion": self.chart_version,
                "appVersion": self.app_version,
            },
        });
        if !self.adopted_clusters.is_empty() {
            let clusters = self.adopted_clusters.as_str();
            set_metadata_entry(
                &mut object,
                "annotations",
                ADOPTED_CLUSTERS_ANNOTATION,
                clusters,
            );
        }
        object
    }

    /// Whether `cluster` is among the adopted clusters.
    pub(crate) fn is_adopted_on(&self, cluster: &str) -> bool {
        (self.adopted_clusters.split(',')).any(|name| name.trim() == cluster)
    }
}

fn get_name_prefix(application: &ObjectKey) -> &'static str {
    if application.namespace().is_empty() {
        "pennant-cluster-release-"
    } else {
        "pennant-release-"
    }
}
