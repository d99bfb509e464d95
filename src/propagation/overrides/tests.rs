mod coercion;

use serde_json::json;

use super::*;
use crate::api::labels::{APPLIED_CLUSTER_OVERRIDES, APPLIED_OVERRIDES};
use crate::manifest::parse_yaml;

const DIGEST: &str = "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
const POD_SPEC: &str = "/spec/template/spec";

fn parse_test_yaml(text: &str) -> Value {
    parse_yaml(text).unwrap()
}

fn build_cluster(name: &str, region: &str) -> Cluster {
    let metadata = json!({
        "name": name,
        "labels": {"example.com/tier": "gold"},
        "annotations": {"odd": "a/b ${cluster.name}"},
    });
    Cluster::from_object(&json!({"metadata": metadata, "spec": {"region": region}})).unwrap()
}

fn build_deployment() -> Value {
    parse_test_yaml(
        "{apiVersion: apps/v1, kind: Deployment, metadata: {name: web, namespace: shop, labels: \
         {app: web}},
          spec: {replicas: 2, template: {spec: {
            initContainers: [{name: setup, image: busybox}],
            containers: [{name: proxy, image: 'envoy:1'},
                         {name: app, image: 'r.example/app:1', args: [a, b],
                          env: [{name: A, value: x}, {name: B, value: x}]}]}}}}",
    )
}

/// Builds a ClusterOverridePolicy, or an OverridePolicy if `name` is `namespace/name`.
fn build_policy(name: &str, spec: &str) -> Value {
    let (kind, metadata) = match name.split_once('/') {
        Some((namespace, name)) => (
            "OverridePolicy",
            json!({"namespace": namespace, "name": name}),
        ),
        None => ("ClusterOverridePolicy", json!({"name": name})),
    };
    json!({
        "apiVersion": "policy.karmada.io/v1alpha1",
        "kind": kind,
        "metadata": metadata,
        "spec": parse_test_yaml(spec),
    })
}

fn build_policy_index(list: &[Value]) -> OverridePolicyIndex {
    let mut policies = OverridePolicyIndex::default();
    for policy in list {
        policies.insert(Arc::new(CompiledOverridePolicy::from_object(policy)));
    }
    policies
}

fn apply_test_policies(
    template: &Value,
    list: &[Value],
) -> Result<OverriddenObject, OverrideError> {
    build_policy_index(list)
        .apply_to_clusters(template, &[&build_cluster("eu-1", "eu")])
        .remove(0)
        .result
}

fn apply_test_overriders(template: &Value, overriders: &str) -> Result<Value, String> {
    let spec = format!("{{overrideRules: [{{variables: true, overriders: {overriders}}}]}}");
    apply_test_policies(template, &[build_policy("p", &spec)])
        .map(|overridden| overridden.object)
        .map_err(|error| format!("{error}{}", error.get_offline_hint()))
}

fn get_value_at_path(object: &Value, path: &str) -> Value {
    object.pointer(path).cloned().unwrap_or_default()
}

#[test]
fn image_rewrite_preserves_other_components() {
    let pinned = format!("r.example/a:v1@{DIGEST}");
    for (image, component, operator, value, expected) in [
        (
            "ubuntu/nginx",
            "Registry",
            "replace",
            "m.example",
            Some("m.example/ubuntu/nginx".to_owned()),
        ),
        (
            "localhost:5000/a",
            "Tag",
            "replace",
            "v2",
            Some("localhost:5000/a:v2".to_owned()),
        ),
        (
            "[::1]:5000/a:v1",
            "Registry",
            "remove",
            "",
            Some("a:v1".to_owned()),
        ),
        (
            &pinned,
            "Registry",
            "replace",
            "m.example/x",
            Some(format!("m.example/x/a:v1@{DIGEST}")),
        ),
        (
            &pinned,
            "Repository",
            "add",
            "-slim",
            Some(format!("r.example/a-slim:v1@{DIGEST}")),
        ),
        (
            &pinned,
            "Tag",
            "remove",
            "",
            Some(format!("r.example/a@{DIGEST}")),
        ),
        (
            &pinned,
            "Tag",
            "add",
            "-rc",
            Some("r.example/a:v1-rc".to_owned()),
        ),
        (
            "a:v1",
            "Tag",
            "replace",
            DIGEST,
            Some(format!("a@{DIGEST}")),
        ),
        ("a", "Tag", "add", "-rc", None),
        ("a:v1", "Repository", "remove", "", None),
        ("a:v1", "Registry", "replace", "https://m.example", None),
        ("Not An Image", "Registry", "replace", "m.example", None),
    ] {
        let overrider = json!({"component": component, "operator": operator, "value": value});
        let rewritten =
            image::rewrite_reference(image, &serde_json::from_value(overrider.clone()).unwrap());
        assert_eq!(rewritten.ok(), expected, "{image} {overrider}");
    }
}

#[test]
fn image_overrider_matches_init_containers_and_cron_jobs_only_by_registry_or_name() {
    let cron_job = json!({
        "apiVersion": "batch/v1",
        "kind": "CronJob",
        "metadata": {"name": "c"},
        "spec": {"jobTemplate": build_deployment()},
    });
    let list_images = |template: &Value, prefix: &str, overrider: &str| {
        let object = apply_test_overriders(
            template,
            &format!("{{imageOverrider: [{{operator: replace, {overrider}}}]}}"),
        )
        .unwrap();
        ["initContainers/0", "containers/0", "containers/1"].map(|container| {
            get_value_at_path(&object, &format!("{prefix}{POD_SPEC}/{container}/image"))
        })
    };
    let mirrored = ["m.example/busybox", "m.example/envoy:1", "m.example/app:1"];
    assert_eq!(
        list_images(
            &build_deployment(),
            "",
            "component: Registry, value: m.example"
        ),
        mirrored
    );
    assert_eq!(
        list_images(
            &cron_job,
            "/spec/jobTemplate",
            "component: Registry, value: m.example"
        ),
        mirrored
    );
    assert_eq!(
        list_images(&build_deployment(), "", "component: Tag, value: v2"),
        ["busybox", "envoy:v2", "r.example/app:v2"]
    );
    assert_eq!(
        list_images(&cron_job, "/spec/jobTemplate", "component: Tag, value: v2"),
        ["busybox", "envoy:1", "r.example/app:1"]
    );
    let named_overrider = "component: Tag, value: v2, containerNames: [setup, app]";
    assert_eq!(
        list_images(&cron_job, "/spec/jobTemplate", named_overrider),
        ["busybox:v2", "envoy:1", "r.example/app:v2"]
    );
}

#[test]
fn plaintext_supports_negative_indices_and_creates_parent_maps() {
    let args = format!("{POD_SPEC}/containers/-1/args");
    for (operator, path, result_path, expected) in [
        (
            "add",
            format!("{args}/-1"),
            format!("{POD_SPEC}/containers/1/args"),
            json!(["a", "b", "v"]),
        ),
        (
            "add",
            format!("{args}/-3"),
            format!("{POD_SPEC}/containers/1/args"),
            json!(["v", "a", "b"]),
        ),
        (
            "replace",
            format!("{args}/-2"),
            format!("{POD_SPEC}/containers/1/args"),
            json!(["v", "b"]),
        ),
        (
            "remove",
            format!("{args}/-1"),
            format!("{POD_SPEC}/containers/1/args"),
            json!(["a"]),
        ),
        (
            "add",
            "/spec/template/metadata/labels/a.io~1b~0".into(),
            "/spec/template/metadata/labels".into(),
            json!({"a.io/b~": "v"}),
        ),
        (
            "add",
            "/data/9000".into(),
            "/data".into(),
            json!({"9000": "v"}),
        ),
    ] {
        let object = apply_test_overriders(
            &build_deployment(),
            &format!("{{plaintext: [{{operator: {operator}, path: '{path}', value: v}}]}}"),
        );
        assert_eq!(
            get_value_at_path(&object.unwrap(), &result_path),
            expected,
            "{operator} {path}"
        );
    }
    for (operator, path, expected) in [
        (
            "add",
            format!("{args}/3"),
            "index 3 is invalid for the list /spec/template/spec/containers/1/args of length 2",
        ),
        ("replace", format!("{args}/-"), "index - is invalid"),
        ("remove", format!("{args}/-3"), "index -3 is invalid"),
        (
            "add",
            format!("{POD_SPEC}/tolerations/-"),
            "creates missing maps but not lists",
        ),
        (
            "add",
            "/metadata/labels/example.com/tier".into(),
            "write / as ~1",
        ),
        (
            "add",
            "/spec/replicas/x".into(),
            "/spec/replicas is neither a map nor a list",
        ),
        (
            "replace",
            "/spec/strategy/type".into(),
            "/spec/strategy does not exist (an API server would default",
        ),
        (
            "remove",
            "/spec/absent".into(),
            "ClusterOverridePolicy p, rule 0: remove /spec/absent: /spec/absent does not",
        ),
    ] {
        let error = apply_test_overriders(
            &build_deployment(),
            &format!("{{plaintext: [{{operator: {operator}, path: '{path}', value: v}}]}}"),
        );
        assert!(error.as_ref().unwrap_err().contains(expected), "{error:?}");
    }
}

#[test]
fn env_and_merge_match_items_by_name_in_any_order() {
    let mut reordered = build_deployment();
    for list in ["containers/1/env", "containers"] {
        reordered
            .pointer_mut(&format!("{POD_SPEC}/{list}"))
            .unwrap()
            .as_array_mut()
            .unwrap()
            .reverse();
    }
    let env_overriders = "{envOverrider: [{containerName: app, operator: add, value: [{name: C, \
                          value: new}]}, {containerName: app, operator: replace, value: [{name: \
                          B, value: new}, {name: D, value: new}]}, {operator: remove, value: \
                          [{name: A}]}]}";
    let merge_patch = "{merge: {spec: {template: {spec: {containers: [{name: app, env: [{name: B, \
                       value: new}, {name: C, value: new}, {name: A, $patch: delete}]}]}}}}}";
    for overriders in [env_overriders, merge_patch] {
        for template in [&build_deployment(), &reordered] {
            let containers = get_value_at_path(
                &apply_test_overriders(template, overriders).unwrap(),
                &format!("{POD_SPEC}/containers"),
            );
            let find_container = |name: &str| {
                containers
                    .as_array()
                    .unwrap()
                    .iter()
                    .find(|container| container["name"] == name)
                    .unwrap()
                    .clone()
            };
            assert_eq!(
                find_container("app")["env"],
                parse_test_yaml("[{name: B, value: new}, {name: C, value: new}]")
            );
            assert_eq!(
                find_container("proxy"),
                parse_test_yaml("{name: proxy, image: 'envoy:1'}")
            );
        }
    }
    let typo = apply_test_overriders(
        &build_deployment(),
        "{merge: {spec: {template: {spec: {containers: [{name: ap, args: [x]}]}}}}}",
    );
    assert!(typo.unwrap_err().contains("container ap does not exist"));
}

#[test]
fn variables_expand_non_recursively_when_enabled() {
    let expand_annotation = |value: &str| {
        let overriders =
            format!("{{annotationsOverrider: [{{operator: add, value: {{note: '{value}'}}}}]}}");
        apply_test_overriders(&build_deployment(), &overriders)
            .map(|object| object.get_annotation("note").unwrap().to_owned())
    };
    assert_eq!(
        expand_annotation("${cluster.name}.${cluster.region}/${cluster.labels.example.com/tier}")
            .unwrap(),
        "eu-1.eu/gold"
    );
    assert_eq!(
        expand_annotation("${cluster.annotations.odd} ${HOME} $${cluster.name}").unwrap(),
        "a/b ${cluster.name} ${HOME} ${cluster.name}"
    );
    assert!(
        expand_annotation("${cluster.provider}")
            .unwrap_err()
            .contains("${cluster.provider} is unset")
    );
    assert!(
        expand_annotation("${cluster.zone}")
            .unwrap_err()
            .contains("${cluster.zone} is not a supported variable")
    );
    assert!(
        expand_annotation("${cluster.name")
            .unwrap_err()
            .contains("is not a supported variable")
    );

    let in_path = apply_test_overriders(
        &build_deployment(),
        "{plaintext: [{operator: add, path: '/spec/${cluster.annotations.odd}', value: 1}]}",
    );
    assert_eq!(in_path.unwrap()["spec"]["a/b ${cluster.name}"], 1);
    let label = apply_test_overriders(
        &build_deployment(),
        "{labelsOverrider: [{operator: add, value: {a: '${cluster.annotations.odd}'}}]}",
    );
    assert!(label.unwrap_err().contains("valid label value"));
    let literal = build_policy(
        "p",
        "{overriders: {plaintext: [{operator: add, path: /spec/a, value: '${cluster.name}'}]}}",
    );
    assert_eq!(
        apply_test_policies(&build_deployment(), &[literal])
            .unwrap()
            .object["spec"]["a"],
        "${cluster.name}"
    );
}

#[test]
fn batch_apply_equals_per_cluster_apply() {
    let mut random = fastrand::Rng::with_seed(7);
    let clusters: Vec<_> = (0..9)
        .map(|index| build_cluster(&format!("m{index}"), ["eu", "us", ""][index % 3]))
        .collect();
    let clusters: Vec<_> = clusters.iter().collect();
    let actions = [
        "omit: true",
        "overriders: {plaintext: [{operator: remove, path: /spec/replicas}]}",
        "overriders: {labelsOverrider: [{operator: add, value: {tier: gold}}]}",
        "overriders: {argsOverrider: [{containerName: app, operator: add, value: [c]}]}",
        "variables: true, overriders: {envOverrider: [{operator: add, value: [{name: R, value: \
         '${cluster.region}'}]}]}",
    ];
    let gold_tier_selectors =
        "[{apiVersion: apps/v1, kind: Deployment, labelSelector: {matchLabels: {tier: gold}}}]";
    let to_comparable = |outcome: &OverrideOutcome| {
        outcome
            .result
            .clone()
            .map(|overridden| (overridden.is_omitted, overridden.object))
    };
    for _ in 0..100 {
        let mut list = ["a", "b", "shop/a", "shop/b"].map(|name| {
            let rules = [(); 2].map(|()| {
                let names: Vec<_> = clusters
                    .iter()
                    .filter(|_| random.bool())
                    .map(|cluster| &cluster.name)
                    .collect();
                format!(
                    "{{targetCluster: {{clusterNames: {names:?}}}, {}}}",
                    actions[random.usize(..actions.len())]
                )
            });
            let selectors = if random.bool() {
                gold_tier_selectors
            } else {
                "[]"
            };
            build_policy(
                name,
                &format!(
                    "{{resourceSelectors: {selectors}, overrideRules: [{}]}}",
                    rules.join(", ")
                ),
            )
        });
        let batch_outcomes =
            build_policy_index(&list).apply_to_clusters(&build_deployment(), &clusters);
        random.shuffle(&mut list);
        let shuffled = build_policy_index(&list);
        assert_eq!(
            batch_outcomes
                .iter()
                .map(|outcome| outcome.cluster_indices.len())
                .sum::<usize>(),
            clusters.len()
        );
        for (index, cluster) in clusters.iter().enumerate() {
            let batch_outcome = batch_outcomes
                .iter()
                .find(|outcome| outcome.cluster_indices.contains(&index))
                .unwrap();
            assert_eq!(
                to_comparable(batch_outcome),
                to_comparable(&shuffled.apply_to_clusters(&build_deployment(), &[cluster])[0])
            );
        }
    }
}

#[test]
fn apply_groups_clusters_with_equal_rules_and_variables() {
    let clusters = [
        build_cluster("a", "eu"),
        build_cluster("b", "us"),
        build_cluster("c", "eu"),
    ];
    let spec = "{overrideRules: [{variables: true, overriders: {merge: {spec: {region: \
                '${cluster.region}'}}}}]}";
    let outcomes = build_policy_index(&[build_policy("p", spec)])
        .apply_to_clusters(&build_deployment(), &clusters.each_ref());
    assert_eq!(
        outcomes
            .into_iter()
            .map(|outcome| outcome.cluster_indices)
            .collect::<Vec<_>>(),
        [vec![0, 2], vec![1]]
    );
}

#[test]
fn omit_takes_precedence_over_failing_patch() {
    let failing = build_policy(
        "a",
        "{overriders: {plaintext: [{operator: remove, path: /absent}]}}",
    );
    assert!(
        apply_test_policies(
            &build_deployment(),
            &[
                failing,
                build_policy("b", "{overrideRules: [{omit: true}]}")
            ]
        )
        .unwrap()
        .is_omitted
    );
}

#[test]
fn override_cannot_change_identity_ownership_or_rbac_fields() {
    for (overriders, expected) in [
        (
            "{plaintext: [{operator: replace, path: /metadata/namespace, value: bank}]}",
            "change /metadata/namespace",
        ),
        (
            "{plaintext: [{operator: replace, path: /metadata, value: {}}]}",
            "change /metadata/name",
        ),
        (
            "{plaintext: [{operator: replace, path: '', value: 1}]}",
            "change /apiVersion",
        ),
        (
            "{plaintext: [{operator: replace, path: /metadata/labels, value: x}]}",
            "/metadata/labels must be a map",
        ),
        ("{merge: {kind: StatefulSet}}", "change /kind"),
        (
            "{labelsOverrider: [{operator: add, value: {pennant.dev/hub: x}}]}",
            "set /metadata/labels/pennant.dev~1hub",
        ),
    ] {
        let error = apply_test_overriders(&build_deployment(), overriders).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
    let binding = parse_test_yaml(
        "{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: b, \
         namespace: shop}, roleRef: {name: view}}",
    );
    let spec = "{overriders: {merge: {roleRef: {name: cluster-admin}}}}";
    assert!(
        apply_test_policies(&binding, &[build_policy("shop/p", spec)])
            .unwrap_err()
            .cause
            .contains("cannot change /roleRef")
    );
    assert_eq!(
        apply_test_policies(&binding, &[build_policy("p", spec)])
            .unwrap()
            .object["roleRef"]["name"],
        "cluster-admin"
    );
}

#[test]
fn errors_and_annotations_exclude_secret_values() {
    let secret = parse_test_yaml(
        "{apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: {a: '{MARKER: 1, MARKER: \
         2}'}}",
    );
    for overriders in [
        "{fieldOverrider: [{fieldPath: /stringData/a, yaml: [{operator: remove, subPath: /x}]}]}",
        "{fieldOverrider: [{fieldPath: /stringData/a, json: [{operator: remove, subPath: /x}]}]}",
        "{imageOverrider: [{predicate: {path: /stringData/a}, component: Tag, operator: remove}]}",
        "{merge: {stringData: {$patch: MARKER}}}",
        "{plaintext: [{operator: replace, path: /stringData/a/b, value: MARKER}]}",
    ] {
        assert!(
            !apply_test_overriders(&secret, overriders)
                .unwrap_err()
                .contains("MARKER"),
            "{overriders}"
        );
    }
    let object = apply_test_overriders(
        &secret,
        "{plaintext: [{operator: add, path: /stringData/b, value: MARKER}]}",
    )
    .unwrap();
    let expected = r#"[{"policyName":"p","rule":0,"paths":["/stringData/b"]}]"#;
    assert_eq!(
        object["metadata"]["annotations"],
        json!({APPLIED_CLUSTER_OVERRIDES: expected})
    );
}

#[test]
fn annotations_are_size_limited_and_replace_stale_values() {
    let mut copied = build_deployment();
    copied["metadata"]["annotations"] = json!({APPLIED_OVERRIDES: "[]"});
    assert_eq!(
        apply_test_policies(&copied, &[]).unwrap().object,
        build_deployment()
    );

    let rule = format!(
        "{{overriders: {{plaintext: [{{operator: add, path: /spec/{}, value: 1}}]}}}}",
        "k".repeat(300)
    );
    let large_policy = build_policy(
        "shop/p",
        &format!("{{overrideRules: [{}]}}", vec![rule; 500].join(", ")),
    );
    let object = apply_test_policies(&build_deployment(), &[large_policy])
        .unwrap()
        .object;
    let text = object.get_annotation(APPLIED_OVERRIDES).unwrap();
    assert!(text.len() <= applied::MAX_ANNOTATION_BYTES);
    assert_eq!(
        serde_json::from_str::<Vec<Value>>(text)
            .unwrap()
            .last()
            .unwrap()["rule"],
        499
    );
}

#[test]
fn invalid_policy_fails_only_matching_templates() {
    let is_failure = |name: &str, selector: &str| {
        apply_test_policies(
            &build_deployment(),
            &[build_policy(
                name,
                &format!("{{resourceSelectors: [{selector}], overrideRulez: []}}"),
            )],
        )
        .is_err()
    };
    assert!(is_failure("shop/p", ""));
    assert!(is_failure("p", "{kind: Deployment, name: web}"));
    assert!(is_failure(
        "p",
        "{apiVersion: apps/v1, kind: Deployment, labelSelector: {matchLabel: {app: db}}}"
    ));
    assert!(!is_failure("bank/p", ""));
    assert!(!is_failure(
        "bank/p",
        "{apiVersion: apps/v1, kind: Deployment, namespace: shop}"
    ));
    assert!(!is_failure(
        "p",
        "{apiVersion: apps/v1, kind: Deployment, name: db}"
    ));
    assert!(!is_failure(
        "p",
        "{apiVersion: apps/v1, kind: Deployment, labelSelector: {matchLabels: {app: db}}}"
    ));
    assert!(!is_failure("p", "{apiVersion: v1, kind: Service}"));
    assert!(!is_failure("p", "7"));
}

#[test]
fn validation_reports_invalid_policy_fields() {
    for (spec, expected) in [
        (
            "{overrideRules: [{}], overriders: {merge: {}}}",
            "spec.overriders: cannot be used together with overrideRules",
        ),
        (
            "{overriders: {plaintext: [{operator: add, path: spec/a}]}}",
            "spec.overriders.plaintext[0].path: must be a JSON",
        ),
        (
            "{overriders: {plaintext: [{operator: add, path: /data/a, valueFrom: {secretKeyRef: {name: a, key: a}}}]}}",
            "plaintext[0].valueFrom: requires an OverridePolicy",
        ),
        (
            "{overriders: {plaintext: [{operator: remove, path: /data/a, valueFrom: {secretKeyRef: {name: a, key: a}}}]}}",
            "cannot be used together with value or with operator remove",
        ),
        (
            "{overriders: {fieldOverrider: [{fieldPath: /a}]}}",
            "requires exactly one of json and yaml",
        ),
        (
            "{overriders: {labelsOverrider: [{operator: add, value: {a: 'b c'}}]}}",
            "not a valid label value",
        ),
        (
            "{overriders: {imageOverrider: [{component: Tag, operator: replace, value: 'a b'}]}}",
            "must be an image tag",
        ),
        (
            "{overriders: {argsOverrider: [{containerName: a, operator: replace}]}}",
            "unknown variant `replace`",
        ),
        (
            "{overrideRules: [{overriders: {plainText: []}}]}",
            "spec.overrideRules[0].overriders.plainText: unknown field",
        ),
    ] {
        let message = CompiledOverridePolicy::from_object(&build_policy("p", spec))
            .validation_errors()
            .unwrap()
            .to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn warnings_report_only_conflicting_writes() {
    let list_warnings = |first: &str, second: &str| {
        let list = [("a", first), ("b", second)]
            .map(|(name, overriders)| build_policy(name, &format!("{{overriders: {overriders}}}")));
        let warnings = apply_test_policies(&build_deployment(), &list)
            .unwrap()
            .applied_rules
            .remove(1)
            .warnings;
        warnings
            .into_iter()
            .map(|warning| warning.kind)
            .collect::<Vec<_>>()
    };
    let format_image_overrider = |component: &str, value: &str| {
        format!(
            "{{imageOverrider: [{{containerNames: [app], component: {component}, operator: \
             replace, value: {value}}}]}}"
        )
    };
    let build_overwrite_warning = |path: &str| PatchWarningKind::Overwrites {
        path: path.into(),
        policy: build_policy("a", "{}").to_key(),
        rule: 0,
    };
    assert_eq!(
        list_warnings(
            &format_image_overrider("Registry", "m.example"),
            &format_image_overrider("Tag", "v2")
        ),
        []
    );
    assert_eq!(
        list_warnings(
            &format_image_overrider("Tag", "v3"),
            &format_image_overrider("Tag", "v2")
        ),
        [build_overwrite_warning(&format!(
            "{POD_SPEC}/containers/1/image"
        ))]
    );
    assert_eq!(
        list_warnings("{}", &format_image_overrider("Tag", "'1'")),
        [PatchWarningKind::Unchanged]
    );
    assert_eq!(
        list_warnings(
            "{merge: {metadata: {labels: {a: b}}}}",
            "{plaintext: [{operator: add, path: /metadata/labels, value: {}}]}"
        ),
        [
            PatchWarningKind::Discards {
                path: "/metadata/labels".into(),
                discarded: "a, app".into()
            },
            build_overwrite_warning("/metadata/labels/a")
        ]
    );
    let path = format!("{POD_SPEC}/containers/1/tty");
    let by_index = list_warnings(
        "{}",
        &format!("{{plaintext: [{{operator: add, path: {path}, value: true}}]}}"),
    );
    assert_eq!(
        by_index,
        [PatchWarningKind::ByIndex {
            path,
            name: "app".into()
        }]
    );
}
