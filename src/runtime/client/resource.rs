//! REST resources and their URL paths.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::api::KnownResource;
use crate::api::binding::ObjectMetadata;
use crate::api::cluster::AccessScope;
use crate::api::object::{GroupKind, get_api_group};
use crate::api::selector::TypePattern;

const ESCAPED_PATH_BYTES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
/// Fits an object's path and the query of an apply.
const TYPICAL_PATH_BYTES: usize = 128;

/// The REST mapping of a kind on one server.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ServedResource {
    /// Group and version.
    pub api_version: String,
    /// The `kind` of its objects.
    pub kind: String,
    /// The resource name in URLs.
    pub(crate) plural: String,
    /// False for a cluster-scoped resource.
    pub(crate) namespaced: bool,
}

impl ServedResource {
    /// The API group and kind.
    pub(crate) fn group_kind(&self) -> GroupKind {
        GroupKind::new(&self.api_version, &self.kind)
    }

    /// Formats the resource as in `deployments.apps` or `services`.
    pub(crate) fn format_qualified_plural(&self) -> String {
        format!("{}.{}", self.plural, get_api_group(&self.api_version))
            .trim_end_matches('.')
            .to_owned()
    }

    /// Whether the hub may manage this resource on a member with the given access scope.
    pub(crate) fn is_in_access_scope(
        &self,
        AccessScope { namespaces, kinds }: &AccessScope,
    ) -> bool {
        if kinds.is_empty() {
            self.namespaced || namespaces.is_empty()
        } else {
            kinds.contains(&self.format_qualified_plural())
        }
    }

    /// Whether a selector with `pattern` can match objects of this resource.
    pub(crate) fn is_covered_by(&self, pattern: &TypePattern) -> bool {
        pattern.matches_type(&self.api_version, &self.kind, self.namespaced)
    }

    /// The path of the objects in `namespace`, or in all namespaces if `namespace` is empty.
    pub fn build_collection_path(&self, namespace: &str) -> String {
        let mut path = build_api_root(&self.api_version);
        if self.namespaced && !namespace.is_empty() {
            path.push_str("/namespaces");
            append_segment(&mut path, namespace);
        }
        path.push('/');
        path.push_str(&self.plural);
        path
    }

    /// The path of one object.
    pub fn build_object_path(&self, namespace: &str, name: &str) -> String {
        let mut path = self.build_collection_path(namespace);
        append_segment(&mut path, name);
        path
    }
}

impl From<KnownResource> for ServedResource {
    fn from(resource: KnownResource) -> Self {
        Self {
            api_version: resource.api_version.into(),
            kind: resource.kind.into(),
            plural: resource.plural.into(),
            namespaced: resource.namespaced,
        }
    }
}

/// The path of one object of `resource`.
pub(crate) fn build_object_path(resource: KnownResource, namespace: &str, name: &str) -> String {
    ServedResource::from(resource).build_object_path(namespace, name)
}

/// The path of the stored binding or Rollout that has `metadata`.
pub(crate) fn build_path_from_metadata(
    resource: KnownResource,
    metadata: &ObjectMetadata,
) -> String {
    build_object_path(resource, &metadata.namespace, &metadata.name)
}

pub(super) fn build_api_root(api_version: &str) -> String {
    let mut path = String::with_capacity(TYPICAL_PATH_BYTES);
    match api_version.split_once('/') {
        Some((group, version)) => {
            path.push_str("/apis");
            append_segment(&mut path, group);
            append_segment(&mut path, version);
        }
        None => {
            path.push_str("/api");
            append_segment(&mut path, api_version);
        }
    }
    path
}

fn append_segment(path: &mut String, segment: &str) {
    path.push('/');
    path.extend(utf8_percent_encode(segment, ESCAPED_PATH_BYTES));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn object_path_escapes_namespace_and_name() {
        assert_eq!(
            build_object_path(crate::api::SECRET, "a/b", "../c?d"),
            "/api/v1/namespaces/a%2Fb/secrets/..%2Fc%3Fd"
        );
    }
}
