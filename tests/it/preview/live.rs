//! Tests the previews against a running hub, and compares them with the member objects.

use std::sync::LazyLock;

use pennant::api::object::ObjectExt;
use pennant::sandbox::executables::{Executable, locate_executable};
use serde_json::{Value, json};

use super::{
    SECRET, TARGET_EU, WEB_DEPLOYMENT, assert_contains_all, format_override_policy,
    format_propagation_policy, format_replicas_overrider, parse_list_items,
};
use crate::harness::{
    CommandOutput, CommandRunner, TestHub, generate_unique_name, get_eu_member, get_us_member,
    wait_until,
};

static HUB: LazyLock<TestHub> = LazyLock::new(TestHub::start_with_members);

/// A unique namespace for the sample application.
struct PreviewNamespace(String);

impl PreviewNamespace {
    fn generate_name() -> Self {
        Self(generate_unique_name("shop"))
    }

    fn deploy_application(extra_documents: &[&str]) -> Self {
        let fixture = Self(HUB.create_namespace("shop"));
        HUB.apply_objects(fixture.format_manifests(extra_documents));
        HUB.apply_objects(fixture.format_manifests(&[
            WEB_DEPLOYMENT,
            SECRET,
            &format_propagation_policy(""),
        ]));
        get_us_member().wait_for_object("Secret", &fixture.0, "keys", |_| true);
        get_us_member().wait_for_object("Deployment", &fixture.0, "web", |_| true);
        fixture
    }

    fn format_manifests(&self, documents: &[&str]) -> String {
        documents
            .join("\n---\n")
            .replace("namespace: shop", &format!("namespace: {}", self.0))
    }

    fn run_diff(&self, documents: &[&str]) -> CommandOutput {
        let mut output = HUB
            .build_pennant_command()
            .args(["diff", "-f", "-"])
            .run_with_input(self.format_manifests(documents));
        output.stdout = output.stdout.replace(&self.0, "shop");
        output
    }
}

/// Whether every field of `subset` has the same value in `superset`.
fn is_json_subset(subset: &Value, superset: &Value) -> bool {
    match (subset, superset) {
        (Value::Object(subset), _) => subset
            .iter()
            .all(|(key, value)| is_json_subset(value, &superset[key])),
        (Value::Array(subset), Value::Array(superset)) => {
            subset.len() == superset.len()
                && subset
                    .iter()
                    .zip(superset)
                    .all(|(subset, superset)| is_json_subset(subset, superset))
        }
        _ => subset == superset,
    }
}

/// Succeeds only on a Deployment that an API server has defaulted.
const MAX_SURGE_OVERRIDER: &str = "overriders: {plaintext: [{operator: replace, path: /spec/strategy/rollingUpdate/maxSurge, value: 1}]}";

#[test]
fn render_and_explain_match_member_objects() {
    let fixture = PreviewNamespace::deploy_application(&[&format_override_policy(
        "eu",
        &[
            &format!("{TARGET_EU}, {}", format_replicas_overrider(5)),
            MAX_SURGE_OVERRIDER,
        ],
    )]);
    get_eu_member().wait_for_object("Secret", &fixture.0, "keys", |_| true);
    get_eu_member().wait_for_object("Deployment", &fixture.0, "web", |web| {
        web["spec"]["replicas"] == 5
    });
    for member in [get_eu_member(), get_us_member()] {
        let mut rendered = parse_list_items(
            &HUB.run_pennant(&[
                "render",
                "-n",
                &fixture.0,
                "--cluster",
                member.name(),
                "-o",
                "json",
            ])
            .expect_success(),
        );
        assert_eq!(
            rendered.iter().map(Value::kind).collect::<Vec<_>>(),
            ["Namespace", "Secret", "Deployment"]
        );
        for object in rendered.drain(..) {
            let member_object = member
                .get_object(object.kind(), object.namespace(), object.name())
                .unwrap();
            assert!(
                is_json_subset(&object, &member_object),
                "{object:#}\n{member_object:#}"
            );
        }
    }

    let run_explain =
        |arguments: &[&str]| HUB.run_pennant(&[&["explain", "-n", &fixture.0], arguments].concat());
    let explained = run_explain(&["deploy/web", "--cluster", "eu"])
        .expect_success()
        .replace(&fixture.0, "shop");
    assert_contains_all(
        &explained,
        &[
            "Claimed by PropagationPolicy shop/shop\n",
            "template: \"25%\"",
            "shop/eu, rule 0: 5  <- wins",
        ],
    );
    HUB.apply_objects(
        fixture
            .format_manifests(&[&format_propagation_policy("").replace("name: shop,", "name: a,")]),
    );
    assert_contains_all(
        &run_explain(&["deploy/web"]).expect_success(),
        &["/a: the template is already claimed"],
    );
    HUB.apply_objects(fixture.format_manifests(&[
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: idle, namespace: shop}}",
    ]));
    assert_contains_all(
        &run_explain(&["cm", "idle"]).expect_success(),
        &["No propagation policy claims the template."],
    );
    assert_contains_all(
        &run_explain(&["deploy/absent"]).expect_failure(),
        &["Deployment", "/absent not found"],
    );
}

#[test]
fn explain_delegates_resource_type_to_kubectl() {
    let kubectl = locate_executable(Executable::Kubectl).unwrap();
    let run_with_kubectl = |arguments: &[&str]| {
        HUB.build_pennant_command()
            .env("PATH", kubectl.parent().unwrap())
            .args(arguments)
            .run_to_completion()
    };
    for arguments in [
        &["explain", "deployments.spec.replicas"][..],
        &["explain", "cm", "--recursive"],
    ] {
        assert_eq!(
            run_with_kubectl(arguments).expect_success(),
            HUB.run_kubectl(arguments).expect_success()
        );
    }
    assert_contains_all(
        &run_with_kubectl(&["explain", "nonsense"]).expect_failure(),
        &["nonsense"],
    );
}

#[test]
fn diff_predicts_apply_without_writes() {
    let fixture = PreviewNamespace::deploy_application(&[]);
    assert_eq!(
        fixture
            .run_diff(&[WEB_DEPLOYMENT, SECRET, &format_propagation_policy("")])
            .expect_success(),
        ""
    );

    let edits = [
        &*WEB_DEPLOYMENT.replace("1.27", "1.28"),
        &SECRET.replace("hunter2", "swordfish"),
        &format_override_policy("eu", &[&format!("{TARGET_EU}, {MAX_SURGE_OVERRIDER}")]),
        &format_propagation_policy("clusterAffinity: {exclude: [us]}"),
    ];
    let list_stored_objects = || {
        let get_content = |object: &Value| json!([object.name(), object["spec"], object["data"]]);
        let kinds = [
            "Deployment",
            "Secret",
            "OverridePolicy",
            "PropagationPolicy",
        ];
        kinds.map(|kind| {
            HUB.list_objects(kind, &fixture.0)
                .iter()
                .map(get_content)
                .collect::<Vec<_>>()
        })
    };
    let before = list_stored_objects();
    let output = fixture.run_diff(&edits);
    assert_eq!(
        (output.exit_code, &*output.stderr, list_stored_objects()),
        (1, "", before)
    );
    let headings: Vec<_> = output
        .stdout
        .lines()
        .filter(|line| line.starts_with(char::is_alphanumeric))
        .collect();
    assert_eq!(
        headings,
        [
            "update Secret shop/keys on ap, eu",
            "delete Secret shop/keys on us: the placement no longer selects the cluster",
            "update Deployment shop/web on ap",
            "update Deployment shop/web on eu",
            "delete Deployment shop/web on us: the placement no longer selects the cluster",
            "4 to update, 2 to delete, on 3 of 3 clusters.",
        ]
    );
    assert_contains_all(
        &output.stdout,
        &[
            "-       maxSurge: 25%\n+       maxSurge: 1\n",
            "+       - image: nginx:1.28",
            "*** (after)",
        ],
    );
    assert!(!output.stdout.contains("c3dvcmRmaXNo") && !output.stdout.contains("aHVudGVyMg"));

    HUB.build_pennant_command()
        .args(["apply", "-f", "-"])
        .run_with_input(fixture.format_manifests(&edits))
        .expect_success();
    get_us_member().wait_for_deletion("Deployment", &fixture.0, "web");
    get_us_member().wait_for_deletion("Secret", &fixture.0, "keys");
    get_eu_member().wait_for_object("Deployment", &fixture.0, "web", |web| {
        web["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 1
    });
    assert_eq!(fixture.run_diff(&edits).expect_success(), "");

    for (invalid_manifest, error) in [
        (
            WEB_DEPLOYMENT.replace("replicas: 2", "replicas: -2"),
            "<stdin>:1: Deployment",
        ),
        (
            WEB_DEPLOYMENT.replace("namespace: shop", "namespace: absent"),
            "namespace absent is neither on the hub nor in the files",
        ),
        (
            SECRET
                .replace("stringData", "data")
                .replace("hunter2", "'not base64!'"),
            "<stdin>:1: Secret",
        ),
    ] {
        let output = fixture.run_diff(&[&invalid_manifest]);
        assert!(
            output.exit_code == 2
                && output.stderr.contains(error)
                && !output.stderr.contains("base64!"),
            "{output:?}"
        );
    }
}

#[test]
fn diff_applies_defaults_for_new_namespace_and_crd() {
    let fixture = PreviewNamespace::generate_name();
    let namespace_manifest = format!(
        "{{apiVersion: v1, kind: Namespace, metadata: {{name: {}}}}}",
        fixture.0
    );
    let crd = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: gauges.preview.example}
spec:
  group: preview.example
  names: {kind: Gauge, plural: gauges}
  scope: Namespaced
  versions:
  - name: v1
    served: true
    storage: true
    schema:
      openAPIV3Schema: {type: object, properties: {spec: {type: object, properties: {size: {type: integer, default: 7}}}}}";
    let gauge = "{apiVersion: preview.example/v1, kind: Gauge, metadata: {name: a, namespace: shop}, spec: {}}";
    let policy = format_propagation_policy("clusterAffinity: {clusterNames: [eu]}")
        .replace("v1, kind: Secret", "preview.example/v1, kind: Gauge");
    let output = fixture.run_diff(&[
        &namespace_manifest,
        crd,
        gauge,
        WEB_DEPLOYMENT,
        &format_override_policy("surge", &[MAX_SURGE_OVERRIDER]),
        &policy,
    ]);
    assert_eq!(output.exit_code, 1, "{output:?}");
    let expected = [
        "create Namespace shop on ap, eu, us",
        "create Gauge shop/a on eu\n",
        "+   size: 7",
        "+       maxSurge: 1",
    ];
    assert_contains_all(&output.stdout, &expected);
    assert_eq!(
        HUB.get_object("Namespace", "", &fixture.0)
            .or(HUB.get_object("CustomResourceDefinition", "", "gauges.preview.example")),
        None
    );
}

#[test]
fn policy_status_reports_lint_findings_and_match_counts() {
    let unmatched_rule = format!(
        "targetCluster: {{clusterNames: [typo]}}, {}",
        format_replicas_overrider(9)
    );
    let failing_rule = format!(
        "{TARGET_EU}, overriders: {{plaintext: [{{operator: remove, path: /spec/absent}}]}}"
    );
    let fixture = PreviewNamespace::deploy_application(&[&format_override_policy(
        "x",
        &[
            &format_replicas_overrider(3),
            &format_replicas_overrider(4),
            &unmatched_rule,
            &failing_rule,
        ],
    )]);
    let list_codes = |status: &Value| {
        status["findings"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|finding| finding["code"].clone())
            .collect::<Value>()
    };
    let expected = json!(["patch-fails", "conflict", "unused-rule"]);
    let status = &HUB.wait_for_object("OverridePolicy", &fixture.0, "x", |policy| {
        list_codes(&policy["status"]) == expected
    })["status"];
    assert_eq!(
        (&status["matchedObjects"], &status["matchedClusters"]),
        (&json!(1), &json!(3))
    );

    let output = HUB.run_pennant(&["lint", "-n", &fixture.0, "-o", "json"]);
    let mut findings: Vec<Value> = serde_json::from_str(&output.stdout).unwrap();
    for finding in &mut findings {
        finding
            .as_object_mut()
            .unwrap()
            .retain(|key, _| !["file", "line", "object"].contains(&key.as_str()));
    }
    assert_eq!(
        (output.exit_code, &json!(findings)),
        (1, &status["findings"])
    );
    assert_contains_all(
        &HUB.run_pennant(&["render", "-n", &fixture.0])
            .expect_failure(),
        &["for cluster eu", "/spec/absent"],
    );

    let wait_for_counts =
        |kind: &str, name: &str, object_count: u32, cluster_count: u32, findings: Value| {
            let expected_status = (json!(object_count), json!(cluster_count), findings);
            HUB.wait_for_object(kind, &fixture.0, name, |policy| {
                let status = &policy["status"];
                (
                    status["matchedObjects"].clone(),
                    status["matchedClusters"].clone(),
                    list_codes(status),
                ) == expected_status
            });
        };
    wait_for_counts("PropagationPolicy", "shop", 2, 3, json!([]));
    HUB.apply_objects(fixture.format_manifests(&[&format_override_policy(
        "x",
        &[&format!("{TARGET_EU}, {}", format_replicas_overrider(3))],
    )]));
    wait_for_counts("OverridePolicy", "x", 1, 1, json!([]));
    HUB.delete_object("Deployment", &fixture.0, "web");
    wait_for_counts("OverridePolicy", "x", 0, 0, json!(["unused-selector"]));
    wait_for_counts(
        "PropagationPolicy",
        "shop",
        1,
        3,
        json!(["unused-selector"]),
    );
    wait_until("kubectl get lists the unused-selector finding", || {
        HUB.run_kubectl(&["get", "op", "-n", &fixture.0])
            .expect_success()
            .contains("unused-selector")
    });
}
