//! The URL of each page.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::{Value, json};

use crate::api::object::{GroupKind, ObjectKey};
use crate::api::{self, KnownResource};

pub(super) const POLICY_KINDS: [KnownResource; 6] = [
    api::PROPAGATION_POLICY,
    api::CLUSTER_PROPAGATION_POLICY,
    api::OVERRIDE_POLICY,
    api::CLUSTER_OVERRIDE_POLICY,
    api::ROLLOUT_POLICY,
    api::CLUSTER_ROLLOUT_POLICY,
];
/// The namespace segment of a cluster-scoped object.
const NO_NAMESPACE: &str = "-";
const ESCAPED_BYTES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Route {
    Fleet,
    Workloads,
    Object(ObjectKey),
    Rollouts,
    Rollout(ObjectKey),
    Databases,
    Database(ObjectKey),
    Policies,
    Policy(KnownResource, ObjectKey),
    Unknown,
}

/// Whether `segment` stays one segment in the path of an API request.
pub(super) fn is_valid_segment(segment: &str) -> bool {
    !matches!(segment, "" | "." | "..") && !segment.contains('/')
}

impl Route {
    pub(super) fn from_path(path: &str) -> Self {
        let decoded: Vec<_> = path
            .split_terminator('/')
            .skip(1)
            .map(|segment| percent_decode_str(segment).decode_utf8_lossy())
            .collect();
        let segments: Vec<&str> = decoded.iter().map(|segment| &**segment).collect();
        if !segments.iter().all(|segment| is_valid_segment(segment)) {
            return Self::Unknown;
        }
        let parse_namespace = |segment: &str| {
            if segment == NO_NAMESPACE {
                String::new()
            } else {
                segment.to_owned()
            }
        };
        match segments[..] {
            [] => Self::Fleet,
            ["workloads"] => Self::Workloads,
            ["rollouts"] => Self::Rollouts,
            ["databases"] => Self::Databases,
            ["policies"] => Self::Policies,
            ["rollouts", namespace, name] => Self::Rollout(api::ROLLOUT.build_key(namespace, name)),
            ["databases", namespace, name] => {
                Self::Database(api::DATABASE.build_key(namespace, name))
            }
            ["objects", qualified_kind, namespace, name] => {
                let (kind, group) = qualified_kind
                    .split_once('.')
                    .unwrap_or((qualified_kind, ""));
                let kind = GroupKind {
                    group: group.to_owned(),
                    kind: kind.to_owned(),
                };
                Self::Object(ObjectKey::from_group_kind(
                    kind,
                    &parse_namespace(namespace),
                    name,
                ))
            }
            ["policies", kind, namespace, name] => POLICY_KINDS
                .into_iter()
                .find(|resource| resource.kind == kind)
                .map_or(Self::Unknown, |resource| {
                    Self::Policy(
                        resource,
                        resource.build_key(&parse_namespace(namespace), name),
                    )
                }),
            _ => Self::Unknown,
        }
    }

    /// The name of the template, and of its entry in the navigation.
    pub(super) fn get_names(&self) -> (&'static str, &'static str) {
        match self {
            Self::Fleet => ("fleet.html", "Fleet"),
            Self::Workloads => ("workloads.html", "Workloads"),
            Self::Object(_) => ("object.html", "Workloads"),
            Self::Rollouts => ("rollouts.html", "Rollouts"),
            Self::Rollout(_) => ("rollout.html", "Rollouts"),
            Self::Databases => ("databases.html", "Databases"),
            Self::Database(_) => ("database.html", "Databases"),
            Self::Policies => ("policies.html", "Policies"),
            Self::Policy(..) => ("policy.html", "Policies"),
            Self::Unknown => ("error.html", ""),
        }
    }
}

/// Formats `kind` as in `Deployment.apps` or `Service`.
pub(super) fn format_qualified_kind(kind: &GroupKind) -> String {
    format!("{}.{}", kind.kind, kind.group)
        .trim_end_matches('.')
        .to_owned()
}

fn format_path(section: &str, kind: Option<&str>, key: &ObjectKey) -> String {
    let namespace = if key.namespace().is_empty() {
        NO_NAMESPACE
    } else {
        key.namespace()
    };
    let segments = [section]
        .into_iter()
        .chain(kind)
        .chain([namespace, key.name()]);
    segments
        .map(|segment| format!("/{}", utf8_percent_encode(segment, ESCAPED_BYTES)))
        .collect()
}

/// The path of the Object page of the template `key`.
pub(super) fn format_object_path(key: &ObjectKey) -> String {
    format_path(
        "objects",
        Some(&format_qualified_kind(key.group_kind())),
        key,
    )
}

/// Describes `key` for a link to its most specific page.
pub(super) fn build_link(key: &ObjectKey) -> Value {
    let is_database = api::DATABASE.matches_key(key);
    let url = if POLICY_KINDS
        .iter()
        .any(|resource| resource.matches_key(key))
    {
        format_path("policies", Some(key.kind()), key)
    } else if api::ROLLOUT.matches_key(key) {
        format_path("rollouts", None, key)
    } else if is_database {
        format_path("databases", None, key)
    } else {
        format_object_path(key)
    };
    let kind = if is_database { "Database" } else { key.kind() };
    json!({"kind": kind, "namespace": key.namespace(), "name": key.name(), "url": url})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_parse_to_their_keys() {
        let role = ObjectKey::new(
            "rbac.authorization.k8s.io/v1",
            "ClusterRole",
            "",
            "a:<b> ?#\"",
        );
        let secret = api::SECRET.build_key("shop", "tls");
        let policy = api::CLUSTER_OVERRIDE_POLICY.build_key("", "mirror");
        let database = api::DATABASE.build_key("shop", "orders");
        for (key, expected) in [
            (&role, Route::Object(role.clone())),
            (&secret, Route::Object(secret.clone())),
            (
                &policy,
                Route::Policy(api::CLUSTER_OVERRIDE_POLICY, policy.clone()),
            ),
            (&database, Route::Database(database.clone())),
        ] {
            assert_eq!(
                Route::from_path(build_link(key)["url"].as_str().unwrap()),
                expected
            );
        }
    }

    #[test]
    fn from_path_rejects_segments_that_change_an_api_path() {
        for path in [
            "/rollouts/%2E%2E/web",
            "/rollouts/shop/a%2Fb",
            "/objects/Secret//web",
            "//example.test",
        ] {
            assert_eq!(Route::from_path(path), Route::Unknown, "{path}");
        }
    }
}
