//! Seeded fuzzing of the crate's parsers and of the planner.
//!
//! For a longer run, use `PENNANT_FUZZ_ROUNDS=100000 PENNANT_FUZZ_SEED=2 cargo test --lib fuzz`.
//! Add a failing input to the test's `samples`, which are always checked unmodified.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::api;
use crate::api::cluster::Cluster;
use crate::api::fuzzer::{EDGE_CASE_STRINGS, fuzz_text, run_fuzzer};
use crate::api::object::ObjectExt;
use crate::api::quantity::Quantity;
use crate::manifest::{self, ManifestSources, apply_strategic_merge, parse_yaml, to_yaml};
use crate::propagation::interpreter::InterpreterRegistry;
use crate::propagation::overrides;
use crate::propagation::plan::plan_all_objects;

/// Replaces a random node of `value` with a value of a random type.
fn mutate_value(value: &mut Value, rng: &mut Rng) {
    let should_descend = rng.u8(..8) > 0;
    match value {
        Value::Object(map) if should_descend && !map.is_empty() => {
            mutate_value(rng.choice(map.values_mut()).unwrap(), rng)
        }
        Value::Array(items) if should_descend && !items.is_empty() => {
            mutate_value(rng.choice(items).unwrap(), rng)
        }
        _ => {
            let original = value.take();
            let text = rng.choice(EDGE_CASE_STRINGS).unwrap();
            let number = json!(rng.choice([0, -1, 1 << 31, i64::MAX, i64::MIN]));
            let extended = json!(format!("{}{text}", original.as_str().unwrap_or("/")));
            let replacements = [
                json!(null),
                json!(true),
                json!(0.5),
                json!([]),
                json!({}),
                json!([original, original]),
                json!({text: original}),
            ];
            *value = rng
                .choice([&replacements[..], &[json!(text), number, extended]].concat())
                .unwrap();
        }
    }
}

#[test]
fn yaml_round_trips_for_mutated_input() {
    let samples = [
        "a: &b {mode: 0644, when: 2001-01-01T00:00:00Z}\nc: {<<: *b, d: [yes, 1_000, 0x1F, 1e3, \
         .inf, ~, 1:30]}\n",
        "text: |+\n  one\n   two\n\nfolded: >-\n  a\n  b\n? key\n: !!str 12\n'q': \"\\u00e9\\n\"\n",
        r#"{"a": [1.0, -0, 9007199254740993, "\ud83d\ude00"], "b": {"": null}}"#,
        "-0o17",
    ];
    let tokens = [
        ": ",
        "- ",
        "#",
        "'",
        "\"",
        "\\",
        "&b ",
        "*b",
        "<<",
        "!!int ",
        "!!float ",
        "!!binary ",
        "---\n",
        "{",
        "]",
        "_",
        "e",
        ".",
        "0b",
        "+",
        "=",
    ];
    fuzz_text(&samples, &tokens, 2000, |text| {
        for value in parse_yaml(text)
            .into_iter()
            .chain([json!({"value": text, text: [text]})])
        {
            let reparsed = parse_yaml(&to_yaml(&json!({"in": value}))).unwrap();
            assert_eq!(reparsed["in"], value);
        }
    });
}

#[test]
fn quantity_round_trips_for_mutated_input() {
    fuzz_text(
        &["250m", "1.5Gi", "12e-3", "+.5", "8Ei", "100000000000E"],
        &["e", "E", "i", "K", "n", ".", "9", "000"],
        2000,
        |text| {
            let Ok(quantity) = text.parse::<Quantity>() else {
                return;
            };
            assert_eq!(quantity.to_string().parse(), Ok(quantity));
            let sum = quantity + quantity - Quantity::from(1);
            assert!(sum.multiply(3).to_f64().is_finite() && !sum.to_string().is_empty());
        },
    );
}

fn apply_overriders(overriders: Value, object: &Value) -> Option<Value> {
    let metadata = json!({"namespace": "shop", "name": "p"});
    let spec = json!({"overrideRules": [{"variables": true, "overriders": overriders}]});
    let policy = json!({
        "apiVersion": api::OVERRIDE_POLICY.api_version,
        "kind": "OverridePolicy",
        "metadata": metadata,
        "spec": spec,
    });
    let mut policies = overrides::OverridePolicyIndex::default();
    policies.insert(overrides::CompiledOverridePolicy::from_object(&policy).into());
    let cluster = Cluster {
        name: "eu".into(),
        ..Cluster::default()
    };
    policies
        .apply_to_clusters(object, &[&cluster])
        .remove(0)
        .result
        .ok()
        .map(|overridden| overridden.object)
}

fn build_pod(image: &str) -> Value {
    let container = json!({
        "name": "app",
        "image": image,
        "args": ["a"],
        "env": [{"name": "A"}],
        "ports": [{"containerPort": 80}],
    });
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": "shop", "name": "web", "annotations": {"config": "a: [1, {b: c}]"}},
        "spec": {"containers": [container]},
    })
}

#[test]
fn registry_override_preserves_repository_and_tag() {
    let image_with_digest = format!("localhost:5000/a/b:v1@sha256:{}", "0f".repeat(32));
    fuzz_text(
        &[
            "nginx",
            "ubuntu/nginx:1.27",
            "[::1]:80/a__b",
            &image_with_digest,
        ],
        &["/", ":", "@", ".", "_", "A", "localhost"],
        2000,
        |image| {
            let overriders = json!({"imageOverrider": [
                {"component": "Registry", "operator": "replace", "value": "m.example"},
            ]});
            let Some(overridden) = apply_overriders(overriders.clone(), &build_pod(image)) else {
                return;
            };
            let result = overridden["spec"]["containers"][0]["image"]
                .as_str()
                .unwrap();
            assert!(
                result == image || image.ends_with(result.strip_prefix("m.example/").unwrap()),
                "{result}"
            );
            assert_eq!(
                apply_overriders(overriders, &overridden).unwrap()["spec"],
                overridden["spec"]
            );
        },
    );
}

#[test]
fn override_preserves_object_identity_for_mutated_patches() {
    let samples = [
        "plaintext: [{path: /metadata/labels/a~1b, operator: add, value: '${cluster.name}'}]",
        "plaintext: [{path: /spec/containers/-1/env/0, operator: remove}, {path: /metadata, \
         operator: add, value: {name: web, namespace: shop}}]",
        "fieldOverrider: [{fieldPath: /metadata/annotations/config, yaml: [{subPath: /a/1/b, \
         operator: replace, value: 1}]}]",
        "merge: {spec: {$setElementOrder/containers: [{name: app}], containers: [{name: app, \
         $retainKeys: [name, image, env], env: [{name: A, $patch: delete}]}]}}",
        "merge: {metadata: {$deleteFromPrimitiveList/finalizers: [a]}, spec: {containers: [{name: \
         app, ports: [{containerPort: 80}, {$patch: replace}]}]}}",
        "imageOverrider: [{component: Tag, operator: add, value: x, predicate: {path: \
         /spec/containers/0/image}}]",
        "envOverrider: [{operator: add, value: [{name: B, value: b}]}], argsOverrider: \
         [{containerName: app, operator: remove, value: [a]}]",
    ];
    let check = |[overriders, object]: &[Value; 2]| {
        _ = apply_strategic_merge(&mut object.clone(), &overriders["merge"]);
        let Some(patched) = apply_overriders(overriders.clone(), object) else {
            return;
        };
        assert_eq!(
            (patched.to_key(), patched.api_version()),
            (object.to_key(), object.api_version())
        );
    };
    let parse_with_pod = |fields: &str| {
        Some([
            parse_yaml(&format!("{{{fields}}}")).ok()?,
            build_pod("nginx:1"),
        ])
    };
    for [overriders, object] in samples.map(|fields| parse_with_pod(fields).unwrap()) {
        assert!(
            apply_overriders(overriders.clone(), &object).is_some(),
            "{overriders}"
        );
    }
    let tokens = [
        "/",
        "~",
        "/-",
        "/0",
        "/name",
        "/kind",
        "${cluster.",
        "$$",
        "}",
        "$patch: replace, ",
        "null",
    ];
    fuzz_text(&samples, &tokens, 2000, |fields| {
        if let Some(input) = parse_with_pod(fields) {
            check(&input);
        }
    });
    let mutate =
        |pair: &mut [Value; 2], rng: &mut Rng| mutate_value(&mut pair[rng.usize(..2)], rng);
    run_fuzzer(
        &samples.map(|fields| parse_with_pod(fields).unwrap()),
        2000,
        mutate,
        check,
    );
}

#[test]
fn lua_matcher_terminates_for_mutated_patterns() {
    let script = "function ReflectStatus(o) for _ in o.text:gmatch(o.pattern) do end return \
                  o.text:match(o.pattern, -9) end";
    let spec = json!({
        "target": {"apiVersion": "v1", "kind": "Pod"},
        "customizations": {"statusReflection": {"luaScript": script}},
    });
    let mut registry = InterpreterRegistry::default();
    registry
        .insert_customization(&json!({"metadata": {"name": "p"}, "spec": spec}))
        .unwrap();
    let samples = [
        "^(%w+)=(%d-)$",
        "%b()%f[%s]",
        "[^]a-z%]]*()%1",
        "(a(.)%2)",
        ")",
    ];
    fuzz_text(
        &samples,
        &["%", "[", "]", "^", "(", ")", "%b", "%f", "%0", "%9", "*"],
        500,
        |pattern| {
            let result = registry.reflect_status(&json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "text": "é=12 (a(b)) aa]",
                "pattern": pattern,
            }));
            assert!(
                result
                    .err()
                    .is_none_or(|error| !error.to_string().contains("timed out after"))
            );
        },
    );
}

/// Any tenant can store such objects, and a panic would stop the hub for all tenants.
#[test]
fn planner_does_not_panic_on_mutated_examples() {
    let load_objects = |paths: &[&str]| {
        let files = paths
            .iter()
            .map(|path| format!("{}/policies/{path}", env!("CARGO_MANIFEST_DIR")).into());
        let documents = ManifestSources {
            files: files.collect(),
            ..ManifestSources::default()
        }
        .load_documents()
        .unwrap();
        documents
            .into_iter()
            .map(|document| document.object)
            .collect::<Vec<_>>()
    };
    let placement = "{clusterAffinities: [{affinityName: a, exclude: [x]}], replicaScheduling: \
                     {}, spreadConstraints: [{maxGroups: 2}]}";
    let selectors = "[{apiVersion: apps/v1, kind: Deployment}, {apiVersion: \
                     apps.kubeblocks.io/v1alpha1, kind: Cluster}]";
    let propagation_policy = format!(
        "{{apiVersion: policy.karmada.io/v1alpha1, kind: ClusterPropagationPolicy, metadata: \
         {{name: all}}, spec: {{resourceSelectors: {selectors}, propagateDeps: true, placement: \
         {placement}}}}}"
    );
    let sets: [&[&str]; 4] = [
        &["overrides", "overrides/demo/shop.yaml"],
        &[
            "databases/sentinel.yaml",
            "databases/redis.yaml",
            "databases/examples/redis.yaml",
        ],
        &["databases/etcd.yaml", "databases/examples/etcd.yaml"],
        &[
            "databases/postgresql.yaml",
            "databases/examples/postgresql.yaml",
        ],
    ];
    let common_objects = [
        load_objects(&["overrides/demo/clusters.yaml"]),
        vec![
            manifest::parse_manifests("", &propagation_policy)
                .unwrap()
                .remove(0)
                .object,
        ],
    ];
    let sets = sets.map(|set| [common_objects.concat(), load_objects(set)].concat());
    // An input is a set index and its mutation seeds, since the objects are too large to print.
    let add_mutation = |(_, seeds): &mut (usize, Vec<u64>), rng: &mut Rng| seeds.push(rng.u64(..));
    run_fuzzer(
        &[0, 1, 2, 3].map(|set| (set, Vec::new())),
        200,
        add_mutation,
        |(set, seeds)| {
            let mut objects = sets[*set].clone();
            for mut rng in seeds.iter().copied().map(Rng::with_seed) {
                mutate_value(&mut rng.choice(&mut objects).unwrap()["spec"], &mut rng);
            }
            assert!(
                !plan_all_objects(objects, jiff::Timestamp::UNIX_EPOCH)
                    .templates
                    .is_empty()
            );
        },
    );
}
