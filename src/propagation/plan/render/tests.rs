//! Tests of the limits of a render and of a plan.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use super::*;
use crate::api::budget::Interrupted;
use crate::database::render::tests::RenderFixture;
use crate::propagation::plan::{
    DependentDemand, ObservedState, ResourceTemplate, plan_all_objects, plan_template,
};

fn build_config_map(data: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "settings", "namespace": "shop"},
        "data": data,
    })
}

fn build_policy(kind: &str, name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": "policy.karmada.io/v1alpha1",
        "kind": kind,
        "metadata": {"name": name, "namespace": "shop"},
        "spec": spec,
    })
}

/// An OverridePolicy with one rule for each of `overriders`.
fn build_override_policy(name: &str, overriders: impl IntoIterator<Item = Value>) -> Value {
    let build_rule = |overriders| json!({"variables": true, "overriders": overriders});
    let rules: Value = overriders.into_iter().map(build_rule).collect();
    build_policy("OverridePolicy", name, json!({"overrideRules": rules}))
}

fn build_add_patch(path: &str, value: Value) -> Value {
    json!({"plaintext": [{"operator": "add", "path": path, "value": value}]})
}

fn build_yaml_patch(path: &str, sub_path: &str, value: Value) -> Value {
    let operation = json!({"operator": "add", "subPath": sub_path, "value": value});
    json!({"fieldOverrider": [{"fieldPath": path, "yaml": [operation]}]})
}

fn build_nested_value(depth: usize) -> Value {
    (0..depth).fold(json!("x"), |value, _| json!({"a": value}))
}

/// A context in which `template` is propagated to `cluster_count` clusters.
fn build_context(template: &Value, mut objects: Vec<Value>, cluster_count: usize) -> PlanContext {
    let selector = json!({"apiVersion": template["apiVersion"], "kind": template["kind"]});
    let spec = json!({"resourceSelectors": [selector], "placement": {}, "propagateDeps": true});
    objects.push(build_policy("PropagationPolicy", "all", spec));
    objects.extend((0..cluster_count).map(|index| {
        json!({
            "apiVersion": "cluster.karmada.io/v1alpha1",
            "kind": "Cluster",
            "metadata": {"name": format!("m{index:04}")},
        })
    }));
    let plan_set = plan_all_objects(objects, Timestamp::UNIX_EPOCH);
    assert_eq!(plan_set.validation_errors, []);
    plan_set.context
}

fn plan_groups(context: &PlanContext, template: &Value) -> Vec<RenderGroup> {
    let input = PlanInput {
        template: &ResourceTemplate::new(template.clone()),
        prior_binding: None,
        dependent_demand: &DependentDemand::default(),
        crd_uid: "",
        get_observed_state: &|_| ObservedState::default(),
        now: Timestamp::UNIX_EPOCH,
    };
    plan_template(context, &input).groups
}

fn render_for_one_cluster(template: &Value, objects: Vec<Value>) -> Result<Value, String> {
    let group = plan_groups(&build_context(template, objects, 1), template).remove(0);
    match group.get_error_message() {
        Some(message) => Err(message.to_owned()),
        None => Ok(group.manifests()[0].parse_object()),
    }
}

#[track_caller]
fn assert_fails_with(result: Result<Value, String>, expected_parts: &[&str]) {
    let message = result.map(drop).unwrap_err();
    for part in expected_parts {
        assert!(message.contains(part), "{part:?} is not in {message:?}");
    }
}

/// 1.2 kB of YAML that expands to about `10^levels` kB.
fn build_alias_document(levels: usize) -> String {
    let lines = (1..=levels).map(|level| {
        let aliases = vec![format!("*a{}", level - 1); 10].join(",");
        format!("a{level}: &a{level} [{aliases}]\n")
    });
    format!("a0: &a0 {}\n{}", "x".repeat(1000), String::from_iter(lines))
}

#[test]
fn embedded_document_is_parsed_once_for_all_rules() {
    let document: String = (0..3000).map(|index| format!("k{index}: [1]\n")).collect();
    let template = build_config_map(json!({"file": document}));
    let rules = (0..3000).flat_map(|index| {
        [
            build_yaml_patch("/data/file", &format!("/k{index}/-"), json!(2)),
            build_add_patch("/data/other", json!("x")),
        ]
    });
    let policy = build_override_policy("many", rules.take(2000));
    let rendered = render_for_one_cluster(&template, vec![policy]).unwrap();
    let text = rendered["data"]["file"].as_str().unwrap();
    assert_eq!(text.matches("- 2\n").count(), 1000);
}

#[test]
fn embedded_document_is_current_for_later_patches() {
    let mut template = build_config_map(json!({"file": "a: 1"}));
    template["list"] = json!(["a: 1"]);
    let edit_file = build_yaml_patch("/data/file", "/b", json!(2));
    let edit_again = build_yaml_patch("/data/file", "/c", json!(3));
    for (replacement, expected) in [
        (build_add_patch("/data/file", json!("z: 0")), "c: 3\nz: 0\n"),
        (
            build_add_patch("/data", json!({"file": "z: 0"})),
            "c: 3\nz: 0\n",
        ),
        (json!({"merge": {"data": {"file": "z: 0"}}}), "c: 3\nz: 0\n"),
        (
            json!({"merge": {"data": {"other": "z"}}}),
            "a: 1\nb: 2\nc: 3\n",
        ),
    ] {
        let rules = [edit_file.clone(), replacement, edit_again.clone()];
        let rendered = render_for_one_cluster(&template, vec![build_override_policy("p", rules)]);
        assert_eq!(rendered.unwrap()["data"]["file"], expected);
    }
    template["spec"] = json!({"list": ["a: 1", "a: 2"]});
    let rules = [
        build_yaml_patch("/spec/list/1", "/b", json!(2)),
        build_add_patch("/spec/list/0", json!("first")),
    ];
    let rendered = render_for_one_cluster(&template, vec![build_override_policy("p", rules)]);
    assert_eq!(
        rendered.unwrap()["spec"]["list"],
        json!(["first", "a: 1", "a: 2\nb: 2\n"])
    );
}

#[test]
fn embedded_document_cannot_change_protected_field() {
    let policy = build_override_policy(
        "p",
        [build_yaml_patch("/metadata/name", "", json!("other"))],
    );
    let result = render_for_one_cluster(&build_config_map(json!({})), vec![policy]);
    assert_fails_with(result, &["cannot change /metadata/name"]);
}

#[test]
fn render_fails_when_output_exceeds_limit() {
    let limit = "output size limit of 3 MiB";
    let template = build_config_map(json!({"file": build_alias_document(4)}));
    let policy = build_override_policy("aliases", [build_yaml_patch("/data/file", "/z", json!(1))]);
    let result = render_for_one_cluster(&template, vec![policy]);
    assert_fails_with(result, &["shop/aliases, rule 0", "/data/file", limit]);

    // Only the indentation is too large.
    let items = vec!["1"; 30_000].join(",");
    let document = format!("{}[{items}]{}", "{a: ".repeat(90), "}".repeat(90));
    let template = build_config_map(json!({"file": document}));
    let policy =
        build_override_policy("indented", [build_yaml_patch("/data/file", "/z", json!(1))]);
    let result = render_for_one_cluster(&template, vec![policy]);
    assert_fails_with(result, &["shop/indented, rule 0", "/data/file", limit]);

    let template = build_config_map(json!({}));
    let build_policies = |get_path: fn(usize) -> String| {
        let build_policy = |index| {
            let patch = build_add_patch(&get_path(index), "x".repeat(100_000).into());
            build_override_policy(&format!("p{index:02}"), [patch])
        };
        (0..40).map(build_policy).collect()
    };
    let result =
        render_for_one_cluster(&template, build_policies(|index| format!("/data/k{index}")));
    assert_fails_with(result, &["shop/p31, rule 0", "/data/k31", limit]);
    // A value that is replaced does not count.
    render_for_one_cluster(&template, build_policies(|_| "/data/k".into())).unwrap();

    // Only the escapes are too large.
    let patch = build_add_patch("/data/k", "\u{1}".repeat(600_000).into());
    let result = render_for_one_cluster(&template, vec![build_override_policy("escapes", [patch])]);
    assert_fails_with(result, &["shop/escapes", limit]);
}

#[test]
fn render_fails_when_memory_exceeds_limit() {
    let limit = "memory limit of 128 MiB";
    let document = format!("[{}]", vec![r#"{"":0}"#; 200_000].join(","));
    let template = build_config_map(json!({"file": document}));
    let operation = json!({"operator": "remove", "subPath": "/0"});
    let patch = json!({"fieldOverrider": [{"fieldPath": "/data/file", "json": [operation]}]});
    let result = render_for_one_cluster(&template, vec![build_override_policy("maps", [patch])]);
    assert_fails_with(result, &["shop/maps, rule 0", "/data/file", limit]);

    // Each recorded path repeats the long key.
    let children: Value = (0..2000).map(|index| (index.to_string(), 1)).collect();
    let patch = json!({"merge": {"k".repeat(200_000): children}});
    let result = render_for_one_cluster(&template, vec![build_override_policy("paths", [patch])]);
    assert_fails_with(result, &["shop/paths, rule 0", limit]);
}

#[test]
fn render_fails_when_nesting_exceeds_limit() {
    let limit = "depth limit of 100";
    let template = build_config_map(json!({}));
    let render_nested = |depth| {
        let patch = build_add_patch(&"/x".repeat(90), build_nested_value(depth));
        render_for_one_cluster(&template, vec![build_override_policy("deep", [patch])])
    };
    assert_eq!(render_nested(10).unwrap()["kind"], "ConfigMap");
    assert_fails_with(render_nested(11), &["shop/deep, rule 0", "/x/x/x", limit]);
    let policy = build_override_policy("deep", [json!({"merge": build_nested_value(101)})]);
    let result = render_for_one_cluster(&template, vec![policy]);
    assert_fails_with(result, &["shop/deep, rule 0", "/a/a/a", limit]);
    let result = render_for_one_cluster(&build_config_map(build_nested_value(100)), Vec::new());
    assert_fails_with(result, &[limit]);
}

/// A ConfigMap, and a rule that needs several seconds to patch it for the clusters in `affinity`.
fn build_slow_input(affinity: Value) -> (Value, Value) {
    let document: String = (0..5000).map(|index| format!("k{index}: 1\n")).collect();
    let mut overriders = build_yaml_patch("/data/file", "/z", json!(1));
    overriders["merge"] = json!({"data": {"file": document}});
    let rules = vec![json!({"targetCluster": affinity, "overriders": overriders}); 200];
    let policy = build_policy("OverridePolicy", "slow", json!({"overrideRules": rules}));
    (build_config_map(json!({})), policy)
}

#[test]
fn cpu_time_limit_fails_only_clusters_of_slow_render() {
    let (template, policy) = build_slow_input(json!({"clusterNames": ["m0001"]}));
    let context = build_context(&template, vec![policy], 3);
    budget::set_render_cpu_limit(Duration::from_millis(100));
    let groups = plan_groups(&context, &template);
    assert_eq!(
        groups[0].iter_cluster_names().collect::<Vec<_>>(),
        ["m0000", "m0002"]
    );
    assert_eq!(groups[0].manifests().len(), 1);
    let result = Err(groups[1].get_error_message().unwrap().to_owned());
    assert_fails_with(result, &["shop/slow, rule ", "CPU time limit of 100ms"]);
}

#[test]
fn quota_interrupts_plan_without_affecting_next_one() {
    let (template, policy) = build_slow_input(json!({}));
    let context = build_context(&template, vec![policy], 1);
    let quota = Duration::from_millis(10);
    let result = budget::run_with_quota(quota, || plan_groups(&context, &template).len());
    assert_eq!(result, Err(Interrupted));
    render_for_one_cluster(&template, Vec::new()).unwrap();
}

#[test]
fn plan_fails_all_clusters_when_total_cpu_time_exceeds_limit() {
    let document: String = (0..1000).map(|index| format!("k{index}: 1\n")).collect();
    let template = build_config_map(json!({"file": document}));
    let patch = build_yaml_patch("/data/file", "/z", json!("${cluster.name}"));
    let context = build_context(
        &template,
        vec![build_override_policy("each", [patch])],
        3000,
    );
    budget::set_render_cpu_limit(Duration::from_millis(100));
    let groups = plan_groups(&context, &template);
    assert_eq!((groups.len(), groups[0].clusters.len()), (1, 3000));
    let result = Err(groups[0].get_error_message().unwrap().to_owned());
    assert_fails_with(result, &["total CPU time limit of 500ms", "shop/each"]);
}

#[test]
fn plan_fails_when_retained_manifests_exceed_limit() {
    let template = build_config_map(json!({}));
    let patches = [
        build_add_patch("/data/large", "x".repeat(1 << 20).into()),
        build_add_patch("/data/name", json!("${cluster.name}")),
    ];
    let context = build_context(&template, vec![build_override_policy("each", patches)], 20);
    let _budget = budget::enter_plan();
    budget::charge_plan_memory(246 << 20).unwrap();
    let result = Err(plan_groups(&context, &template)[0]
        .get_error_message()
        .unwrap()
        .to_owned());
    assert_fails_with(result, &["total memory limit of 256 MiB", "shop/each"]);
}

#[test]
fn plan_shares_template_content_among_clusters_with_variables() {
    let template = build_config_map(json!({"large": "x".repeat(10_000)}));
    let patch = build_add_patch("/data/name", json!("${cluster.name}"));
    let context = build_context(
        &template,
        vec![build_override_policy("each", [patch])],
        1000,
    );
    let groups = plan_groups(&context, &template);
    assert_eq!(groups.len(), 1000);
    for (group, cluster) in groups.iter().zip(context.clusters.iter()) {
        let manifest = &group.manifests()[0];
        let object = manifest.parse_object();
        assert_eq!(object["data"]["name"], cluster.name);
        assert_eq!(
            **manifest,
            RenderedManifest::new(&object, ConflictResolution::Abort)
        );
        assert!(manifest.json.get_own_bytes() < 1000);
    }
}

#[test]
fn cpu_time_limit_applies_to_sum_of_hook_calls() {
    let script = "function GetDependencies() for i = 1, 3e6 do end end";
    let customization = json!({
        "apiVersion": "config.karmada.io/v1alpha1",
        "kind": "ResourceInterpreterCustomization",
        "metadata": {"name": "slow"},
        "spec": {
            "target": {"apiVersion": "v1", "kind": "ConfigMap"},
            "customizations": {"dependencyInterpretation": {"luaScript": script}},
        },
    });
    let template = build_config_map(json!({}));
    let context = build_context(&template, vec![customization], 1);
    budget::set_render_cpu_limit(Duration::from_millis(500));
    let _budget = budget::enter_render();
    let error = (0..1000).find_map(|_| list_dependencies(&context, &template).err());
    let message = error.unwrap().to_string();
    assert!(message.contains("its CPU time limit of 500ms"), "{message}");
}

#[test]
fn database_with_maximum_replicas_is_within_limits() {
    let RenderFixture {
        mut objects,
        mut database,
    } = RenderFixture::new();
    database["spec"]["componentSpecs"][0]["replicas"] = json!(1000);
    let labels = json!({"operator": "add", "value": {"site": "${cluster.name}"}});
    objects.push(build_override_policy(
        "each",
        [json!({"labelsOverrider": [labels]})],
    ));
    let context = build_context(&database, objects, 3);
    let groups = plan_groups(&context, &database);
    let errors: Vec<_> = groups.iter().map(RenderGroup::get_error_message).collect();
    assert_eq!(errors, [None; 3]);

    let component = database["spec"]["componentSpecs"][0].clone();
    database["spec"]["componentSpecs"] = vec![component; 257].into();
    let result = Err(plan_groups(&context, &database)[0]
        .get_error_message()
        .unwrap()
        .to_owned());
    assert_fails_with(result, &["spec.componentSpecs", "the limit is 256"]);
}

#[test]
fn database_fails_when_variable_references_exceed_memory_limit() {
    let RenderFixture {
        mut objects,
        mut database,
    } = RenderFixture::new();
    let definition = objects
        .iter_mut()
        .find(|object| object.kind() == "ClusterDefinition");
    let container =
        &mut definition.unwrap()["spec"]["componentDefs"][0]["podSpec"]["containers"][0];
    container["env"] = json!([{"name": "A", "value": "1"}]);
    let variables = json!({"A": "x".repeat(100_000), "B": "$(A)".repeat(2000)});
    let annotation = crate::database::render::labels::EXTRA_ENV;
    database["metadata"]["annotations"] = json!({annotation: variables.to_string()});
    let result = render_for_one_cluster(&database, objects);
    assert_fails_with(
        result,
        &["spec.componentSpecs[0]", "memory limit of 128 MiB"],
    );
}
