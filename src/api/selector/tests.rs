use serde::de::DeserializeOwned;
use serde_json::json;

use super::*;
use crate::api::object::ObjectExt;
use crate::api::{CLUSTER_OVERRIDE_POLICY, OVERRIDE_POLICY};

fn deserialize_value<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn build_pod() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "web", "namespace": "shop", "labels": {"a": "1"}},
    })
}

fn build_pod_selector(mut fields: Value) -> ResourceSelector {
    fields["apiVersion"] = json!("v1");
    fields["kind"] = json!("Pod");
    deserialize_value(fields)
}

#[test]
fn name_selector_has_priority_over_labels_and_ignores_them() {
    for (selector, expected) in [
        (json!({}), Some(MatchPriority::Kind)),
        (json!({"labelSelector": {}}), Some(MatchPriority::Labels)),
        (json!({"labelSelector": {"matchLabels": {"a": "2"}}}), None),
        (
            json!({"name": "web", "labelSelector": {"matchLabels": {"a": "2"}}}),
            Some(MatchPriority::Name),
        ),
        (json!({"name": "db", "labelSelector": {}}), None),
        (json!({"namespace": "bank"}), None),
    ] {
        assert_eq!(
            compute_match_priority(
                &[build_pod_selector(selector.clone())],
                build_pod().as_selector_target()
            ),
            expected,
            "{selector}"
        );
    }
    assert_eq!(
        compute_match_priority(
            &[
                build_pod_selector(json!({"name": "web"})),
                build_pod_selector(json!({}))
            ],
            build_pod().as_selector_target()
        ),
        Some(MatchPriority::Name)
    );
    assert_eq!(
        compute_match_priority(&[], build_pod().as_selector_target()),
        None
    );
}

#[test]
fn affinity_mismatch_reports_failing_requirement() {
    let spec = json!({"region": "eu", "zones": ["a", "b"]});
    let cluster = Cluster::from_object(
        &json!({"metadata": {"name": "m", "labels": {"env": "dev"}}, "spec": spec}),
    )
    .unwrap();
    let build_affinity = |selector: &str, key: &str, operator: &str, values: &[&str]| {
        let requirement = json!({"key": key, "operator": operator, "values": values});
        json!({selector: {"matchExpressions": [requirement]}})
    };
    for (affinity, expected) in [
        (json!({"clusterNames": []}), None),
        (
            json!({"clusterNames": ["m"], "exclude": ["m"]}),
            Some("the cluster is listed in exclude"),
        ),
        (
            json!({"clusterNames": ["n"]}),
            Some("the cluster is not listed in clusterNames"),
        ),
        (
            build_affinity("fieldSelector", "zone", "In", &["b", "c"]),
            None,
        ),
        (
            build_affinity("fieldSelector", "zone", "NotIn", &["b"]),
            Some("zone is a, b, but the selector excludes [b]"),
        ),
        (
            build_affinity("fieldSelector", "provider", "NotIn", &["x"]),
            None,
        ),
        (
            build_affinity("fieldSelector", "provider", "In", &["x"]),
            Some("provider is unset, but the selector requires one of [x]"),
        ),
        (
            build_affinity("labelSelector", "tier", "NotIn", &["x"]),
            None,
        ),
        (
            build_affinity("labelSelector", "tier", "Exists", &[]),
            Some("label tier is unset, but the selector requires the key to exist"),
        ),
    ] {
        let affinity: ClusterAffinity = deserialize_value(affinity);
        assert_eq!(
            describe_affinity_mismatch(&affinity, &cluster).as_deref(),
            expected,
            "{affinity:?}"
        );
        assert_eq!(matches_affinity(&affinity, &cluster), expected.is_none());
    }
}

#[test]
fn validation_reports_malformed_selector_fields() {
    let labels = json!({
        "matchLabels": {"a b": "c"},
        "matchExpressions": [{"key": "x.io/a", "operator": "In"}],
    });
    let errors = validate_resource_selectors(
        &[build_pod_selector(
            json!({"namespace": "bank", "labelSelector": labels}),
        )],
        "shop",
    );
    assert_eq!(
        errors
            .iter()
            .map(|error| error.field.as_str())
            .collect::<Vec<_>>(),
        [
            "spec.resourceSelectors[0].namespace",
            "spec.resourceSelectors[0].labelSelector.matchLabels",
            "spec.resourceSelectors[0].labelSelector.matchExpressions[0].values",
        ]
    );
    let fields =
        json!({"fieldSelector": {"matchExpressions": [{"key": "rack", "operator": "Exists"}]}});
    assert_eq!(validate_affinity(&deserialize_value(fields), "at").len(), 2);
}

#[test]
fn index_restricts_namespaced_policy_to_its_namespace() {
    let mut index = SelectorIndex::default();
    index.insert_with_selectors(OVERRIDE_POLICY.build_key("shop", "all"), &[], "all");
    index.insert_with_selectors(
        OVERRIDE_POLICY.build_key("shop", "twice"),
        &[
            build_pod_selector(json!({})),
            build_pod_selector(json!({"name": "web"})),
        ],
        "twice",
    );
    index.insert_with_selectors(
        OVERRIDE_POLICY.build_key("bank", "reach"),
        &[build_pod_selector(json!({"namespace": "shop"}))],
        "reach",
    );
    index.insert_with_selectors(OVERRIDE_POLICY.build_key("bank", "other"), &[], "other");
    index.insert_with_selectors(
        CLUSTER_OVERRIDE_POLICY.build_key("", "db"),
        &[build_pod_selector(json!({"name": "db"}))],
        "db",
    );
    index.insert_with_selectors(
        CLUSTER_OVERRIDE_POLICY.build_key("", "wide"),
        &[build_pod_selector(json!({}))],
        "wide",
    );
    assert_eq!(
        index.find_candidates(build_pod().as_selector_target()),
        [&"wide", &"all", &"twice"]
    );

    index.insert_with_selectors(
        OVERRIDE_POLICY.build_key("shop", "twice"),
        &[build_pod_selector(json!({"name": "db"}))],
        "moved",
    );
    assert_eq!(
        index.remove(&CLUSTER_OVERRIDE_POLICY.build_key("", "wide")),
        Some("wide")
    );
    assert_eq!(
        index.find_candidates(build_pod().as_selector_target()),
        [&"all"]
    );
}

#[test]
fn wildcard_has_lower_priority_than_exact_type() {
    let mut priorities = Vec::new();
    for criteria in [
        json!({}),
        json!({"labelSelector": {"matchLabels": {"a": "1"}}}),
        json!({"name": "web"}),
    ] {
        for (api_version, kind) in [("*", "*"), ("v1", "*"), ("*", "Pod"), ("v1", "Pod")] {
            let selector = ResourceSelector {
                api_version: api_version.into(),
                kind: kind.into(),
                ..build_pod_selector(criteria.clone())
            };
            let selectors = [selector];
            let mut index = SelectorIndex::default();
            index.insert_with_selectors(
                OVERRIDE_POLICY.build_key("shop", "local"),
                &selectors,
                "local",
            );
            index.insert_with_selectors(
                OVERRIDE_POLICY.build_key("bank", "foreign"),
                &selectors,
                "foreign",
            );
            assert_eq!(
                index.find_candidates(build_pod().as_selector_target()),
                [&"local"]
            );
            priorities.push(
                compute_match_priority(&selectors, build_pod().as_selector_target()).unwrap(),
            );
        }
    }
    assert!(
        priorities.is_sorted_by(|lower, higher| lower < higher),
        "{priorities:?}"
    );
    for selector in [
        json!({"apiVersion": "apps/v1", "kind": "*"}),
        json!({"apiVersion": "*", "kind": "Secret"}),
        json!({"apiVersion": "*", "kind": "*", "labelSelector": {"matchLabels": {"a": "2"}}}),
    ] {
        assert_eq!(
            compute_match_priority(
                &[deserialize_value(selector.clone())],
                build_pod().as_selector_target()
            ),
            None,
            "{selector}"
        );
    }
}

#[test]
fn validation_rejects_partial_and_name_wildcards() {
    let list_error_fields = |selector: Value| -> Vec<String> {
        let errors = validate_resource_selectors(&[deserialize_value(selector)], "").into_iter();
        errors
            .map(|error| error.field.replace("spec.resourceSelectors[0].", ""))
            .collect()
    };
    assert!(list_error_fields(json!({"apiVersion": "*", "kind": "*"})).is_empty());
    assert_eq!(
        list_error_fields(
            json!({"apiVersion": "apps/*", "kind": "Cluster*", "namespace": "*", "name": "*"})
        ),
        ["apiVersion", "kind", "namespace", "name"]
    );
}

#[test]
fn index_filters_candidates_by_match_labels() {
    let mut index = SelectorIndex::default();
    for (name, criteria) in [
        ("all", json!({"labelSelector": {}})),
        (
            "db",
            json!({"labelSelector": {"matchLabels": {"app": "db"}}}),
        ),
        (
            "named",
            json!({"name": "web", "labelSelector": {"matchLabels": {"app": "db"}}}),
        ),
        (
            "web",
            json!({"labelSelector": {"matchLabels": {"app": "web"}}}),
        ),
    ] {
        let key = OVERRIDE_POLICY.build_key("shop", name);
        index.insert_with_selectors(key, &[build_pod_selector(criteria)], name);
    }
    let metadata = json!({"namespace": "shop", "name": "web", "labels": {"app": "web"}});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata});
    let snapshot = index.clone();
    index.remove(&OVERRIDE_POLICY.build_key("shop", "web"));
    let target = pod.as_selector_target();
    assert_eq!(
        snapshot.find_candidates_by_labels(target),
        [&"all", &"named", &"web"]
    );
    assert_eq!(index.find_candidates_by_labels(target), [&"all", &"named"]);
    assert_eq!(index.find_candidates(target), [&"all", &"db", &"named"]);
}
