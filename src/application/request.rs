//! The complete input of one render.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use super::ObjectGetter;
use super::values::resolve_values;
use crate::api::application::{ApplicationSource, ApplicationSpec, get_reference_namespace};
use crate::api::cluster::Cluster;
use crate::api::object::ObjectExt;

/// Everything that determines a render. It has no repository credentials, but its values can be
/// from Secrets, so a digest of it must be keyed.
#[derive(Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RenderRequest {
    pub(crate) release_name: String,
    /// The release's namespace.
    pub(crate) namespace: String,
    pub(crate) source: ApplicationSource,
    pub(crate) values: Value,
    /// `values` with placeholders for those from Secrets. `None` if there are none.
    pub(crate) redacted_values: Option<Value>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) integer_paths: Vec<String>,
    /// Empty selects helm's default.
    pub(crate) kube_version: String,
    /// Each `GROUP/VERSION` and `GROUP/VERSION/KIND` that the member serves, sorted. Most
    /// outputs depend on few of them, so they are not part of the request's digest.
    #[serde(skip)]
    pub(crate) api_versions: Vec<String>,
}

impl fmt::Debug for RenderRequest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("RenderRequest")
            .field("release_name", &self.release_name)
            .field("namespace", &self.namespace)
            .field("source", &self.source)
            .finish_non_exhaustive()
    }
}

/// Builds the request for `cluster`. `application` has its overrides applied, and `spec` is decoded
/// from it. Clusters with equal values, versions and APIs get equal requests.
pub(crate) fn build_render_request(
    application: &Value,
    spec: &ApplicationSpec,
    cluster: &Cluster,
    get_object: &mut ObjectGetter,
) -> Result<RenderRequest, String> {
    let key = application.to_key();
    let merged = resolve_values(spec, get_reference_namespace(&key), cluster, get_object)?;
    let mut api_versions = Vec::new();
    for api in cluster.status.api_enablements.iter() {
        let group_version = &api.group_version;
        api_versions.push(group_version.clone());
        let kinds = api.resources.iter().map(|resource| &resource.kind);
        api_versions.extend(kinds.map(|kind| format!("{group_version}/{kind}")));
    }
    api_versions.sort_unstable();
    api_versions.dedup();
    Ok(RenderRequest {
        release_name: key.name().to_owned(),
        namespace: spec.get_release_namespace(&key).to_owned(),
        source: spec.source.clone(),
        redacted_values: Some(merged.redacted_values).filter(|values| *values != merged.values),
        values: merged.values,
        integer_paths: spec.integer_paths.clone(),
        kube_version: cluster.status.kubernetes_version.clone(),
        api_versions,
    })
}
