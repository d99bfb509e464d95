//! API discovery.

use http::HeaderValue;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIResource, ObjectMeta};
use kube::core::discovery::v2::GroupVersionKind;
use serde::Deserialize;

use super::resource::build_api_root;
use super::{ApiRequest, Client, Error, ServedResource, ignore_not_found, parse_response};
use crate::api::object::GroupKind;

const AGGREGATED_DISCOVERY_MEDIA_TYPE: &str =
    "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

/// One resource at one version.
#[derive(Clone, Debug)]
pub struct DiscoveredResource {
    /// Its REST mapping.
    pub resource: ServedResource,
    /// Its short names and its singular name.
    pub(crate) aliases: Vec<String>,
    /// Categories such as `all`.
    pub(crate) categories: Vec<String>,
    /// The supported verbs.
    pub(crate) verbs: Vec<String>,
    /// Whether this is the first version, in the server's order of preference, to have the kind.
    pub(crate) is_preferred: bool,
}

/// All resources of a server.
#[derive(Clone, Debug, Default)]
pub struct DiscoveryResult {
    /// In the server's order of preference.
    pub resources: Vec<DiscoveredResource>,
    /// Group versions whose aggregated server is unavailable. `resources` may lack their entries.
    pub(crate) stale_api_versions: Vec<String>,
    /// The ETag of `/apis`, which does not cover the core group.
    pub(crate) etag: Option<HeaderValue>,
}

// kube's `APIGroupDiscoveryList` cannot replace the next four types. It rejects `"verbs": null`,
// which the server emits for an aggregated API that has a subresource but not its parent.
#[derive(Default, Deserialize)]
#[serde(default)]
struct AggregatedGroupList {
    items: Vec<AggregatedGroup>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AggregatedGroup {
    metadata: ObjectMeta,
    versions: Vec<AggregatedVersion>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AggregatedVersion {
    version: String,
    freshness: String,
    resources: Vec<AggregatedResource>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AggregatedResource {
    resource: String,
    response_kind: Option<GroupVersionKind>,
    scope: String,
    singular_resource: String,
    short_names: Vec<String>,
    categories: Vec<String>,
    verbs: Option<Vec<String>>,
}

/// An `APIResourceList`, without the check of its `apiVersion`, which aggregated servers vary.
#[derive(Deserialize)]
struct VersionResourceList {
    #[serde(default)]
    resources: Vec<APIResource>,
}

impl Client {
    /// Resolves `kind` at `api_version`. `None` if it is not served or cannot be watched.
    pub(crate) async fn discover_resource(
        &self,
        api_version: &str,
        kind: &str,
    ) -> Result<Option<ServedResource>, Error> {
        let resources = self.discover_version(api_version).await?;
        Ok(resources.into_iter().find(|served| served.kind == kind))
    }

    /// The resources of `api_version` that can be watched. Empty if it is not served.
    pub(crate) async fn discover_version(
        &self,
        api_version: &str,
    ) -> Result<Vec<ServedResource>, Error> {
        let request = ApiRequest::get(build_api_root(api_version));
        let list: Option<VersionResourceList> = ignore_not_found(self.request_json(request).await)?;
        Ok(list
            .into_iter()
            .flat_map(|list| list.resources)
            .filter(|resource| resource.verbs.iter().any(|verb| verb == "watch"))
            .filter(|resource| !resource.name.contains('/'))
            .map(|resource| ServedResource {
                api_version: api_version.to_owned(),
                kind: resource.kind,
                plural: resource.name,
                namespaced: resource.namespaced,
            })
            .collect())
    }

    /// Lists all resources in two requests. Requires Kubernetes 1.30 or later.
    pub async fn discover_resources(&self) -> Result<DiscoveryResult, Error> {
        let ((etag, named_groups), core_group) = tokio::try_join!(
            self.send_request_with_etag(build_discovery_request("/apis")),
            self.send_request(build_discovery_request("/api"))
        )?;
        DiscoveryResult::from_responses(etag, &core_group, &named_groups)
    }

    /// Like [`Client::discover_resources`], but returns `None` if `previous_etag` is current.
    pub(crate) async fn discover_resources_if_changed(
        &self,
        previous_etag: Option<HeaderValue>,
    ) -> Result<Option<DiscoveryResult>, Error> {
        let request = build_discovery_request("/apis").with_if_none_match(previous_etag);
        let (etag, named_groups) = match self.send_request_with_etag(request).await {
            Err(error) if error.is_not_modified() => return Ok(None),
            result => result?,
        };
        let core_group = self.send_request(build_discovery_request("/api")).await?;
        DiscoveryResult::from_responses(etag, &core_group, &named_groups).map(Some)
    }
}

fn build_discovery_request(path: &str) -> ApiRequest {
    ApiRequest::get(path).with_accept(AGGREGATED_DISCOVERY_MEDIA_TYPE)
}

impl DiscoveryResult {
    /// The version of `kind` that the server prefers.
    pub(crate) fn find_preferred(&self, kind: &GroupKind) -> Option<&ServedResource> {
        self.resources
            .iter()
            .map(|entry| &entry.resource)
            .find(|resource| resource.group_kind() == *kind)
    }

    /// The resources that can be templates, at every version: those that support create, list and
    /// watch, and satisfy `is_propagatable`.
    pub(crate) fn iter_template_kinds(
        &self,
        is_propagatable: impl Fn(&GroupKind) -> bool,
    ) -> impl Iterator<Item = &DiscoveredResource> {
        self.resources.iter().filter(move |entry| {
            let has_verb = |required: &&str| entry.verbs.iter().any(|verb| verb == required);
            ["create", "list", "watch"].iter().all(has_verb)
                && is_propagatable(&entry.resource.group_kind())
        })
    }

    fn from_responses(
        etag: Option<HeaderValue>,
        core_group: &[u8],
        named_groups: &[u8],
    ) -> Result<Self, Error> {
        let mut discovery = Self {
            etag,
            ..Self::default()
        };
        for body in [core_group, named_groups] {
            for group in parse_response::<AggregatedGroupList>(body)?.items {
                discovery.add_group(group);
            }
        }
        Ok(discovery)
    }

    fn add_group(&mut self, group: AggregatedGroup) {
        let first_index = self.resources.len();
        for version in group.versions {
            let api_version = match group.metadata.name.as_deref() {
                None | Some("") => version.version,
                Some(name) => format!("{name}/{}", version.version),
            };
            if version.freshness == "Stale" {
                self.stale_api_versions.push(api_version.clone());
            }
            for mut entry in version.resources {
                let kind = entry
                    .response_kind
                    .and_then(|response_kind| response_kind.kind);
                let Some(kind) = kind.filter(|kind| !kind.is_empty()) else {
                    continue;
                };
                let is_preferred = self.resources[first_index..]
                    .iter()
                    .all(|previous| previous.resource.kind != kind);
                entry.short_names.push(entry.singular_resource);
                self.resources.push(DiscoveredResource {
                    resource: ServedResource {
                        api_version: api_version.clone(),
                        kind,
                        plural: entry.resource,
                        namespaced: entry.scope == "Namespaced",
                    },
                    aliases: entry.short_names,
                    categories: entry.categories,
                    verbs: entry.verbs.unwrap_or_default(),
                    is_preferred,
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn discovery_accepts_null_verbs_and_prefers_first_version() {
        let widgets = json!({"resource": "widgets", "responseKind": {"kind": "Widget"}});
        let placeholder = json!({"resource": "pods", "responseKind": {"kind": ""}, "verbs": null});
        let versions = json!([
            {"version": "v2", "resources": [widgets, placeholder]},
            {"version": "v1", "resources": [widgets], "freshness": "Stale"},
        ]);
        let groups = json!({"items": [{"metadata": {"name": "a.example"}, "versions": versions}]});
        let discovery =
            DiscoveryResult::from_responses(None, b"{}", groups.to_string().as_bytes()).unwrap();
        let entries: Vec<_> = discovery
            .resources
            .iter()
            .map(|entry| (entry.resource.api_version.as_str(), entry.is_preferred))
            .collect();
        assert_eq!(entries, [("a.example/v2", true), ("a.example/v1", false)]);
        assert_eq!(discovery.stale_api_versions, ["a.example/v1"]);
    }
}
