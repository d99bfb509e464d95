//! The offline previews of applications, which need no server.

use std::path::PathBuf;
use std::sync::atomic::Ordering;

use pennant::api::object::ObjectExt;
use pennant::api::secret::decode_secret_text;
use pennant::manifest::parse_manifests;
use serde_json::{Value, json};

use super::repository::ChartRepository;
use super::{
    assert_contains_all, build_policy, build_secret, build_secret_rule, create_chart_copy,
    write_file,
};
use crate::fleet_commands::docs_examples::parse_documented_arguments;
use crate::harness::{CommandOutput, CommandRunner, build_pennant_command};

/// A chart, an Application of it, and the members eu and us.
struct PreviewFixture {
    directory: PathBuf,
}

impl PreviewFixture {
    fn new() -> Self {
        let directory = create_chart_copy("preview");
        let widgets = json!([{"groupVersion": "example.com/v1", "resources": [{"name": "widgets", "kind": "Widget"}]}]);
        let clusters = [("eu", "v1.33.1", widgets), ("us", "v1.34.2", json!([]))];
        for (name, version, apis) in clusters {
            let cluster = json!({
                "apiVersion": "cluster.karmada.io/v1alpha1",
                "kind": "Cluster",
                "metadata": {"name": name},
                "spec": {"region": name},
                "status": {"kubernetesVersion": version, "apiEnablements": apis},
            });
            write_file(
                &directory,
                &format!("clusters/{name}.json"),
                cluster.to_string(),
            );
        }
        Self { directory }
    }

    /// Writes an Application with `spec`, its propagation policy and `other_objects` to `name`.
    fn write_inputs(&self, name: &str, mut spec: Value, other_objects: &[Value]) {
        spec["source"] = json!({"bundle": {"path": "chart"}});
        let objects = [
            json!({
                "apiVersion": "pennant.dev/v1alpha1",
                "kind": "Application",
                "metadata": {"name": "web", "namespace": "shop"},
                "spec": spec,
            }),
            build_policy(
                "PropagationPolicy",
                "shop",
                "Application",
                json!({"placement": {}}),
            ),
        ];
        let documents: Vec<_> = objects
            .iter()
            .chain(other_objects)
            .map(Value::to_string)
            .collect();
        write_file(&self.directory, name, documents.join("\n"));
    }

    fn build_command(&self, arguments: &str) -> std::process::Command {
        let mut command = build_pennant_command();
        command
            .current_dir(&self.directory)
            .args(arguments.split(' '));
        command
    }

    fn run_command(&self, arguments: &str) -> CommandOutput {
        self.build_command(arguments).run_to_completion()
    }

    fn render_object(&self, cluster: &str, kind: &str) -> Value {
        let output = self.run_command(&format!("render -f app.json clusters --cluster {cluster}"));
        let documents = parse_manifests("output", &output.expect_success()).unwrap();
        let mut objects = documents.into_iter().map(|document| document.object);
        objects
            .find(|object| (object.kind(), object.name()) == (kind, "web"))
            .unwrap()
    }
}

fn build_override_policy(selected_kind: &str, rules: Value) -> Value {
    build_policy(
        "OverridePolicy",
        "shop",
        selected_kind,
        json!({"overrideRules": rules}),
    )
}

fn build_token_objects(token: &str) -> Vec<Value> {
    vec![
        build_secret("shop", "token-eu", json!({"token": token})),
        build_secret("shop", "token-us", json!({"token": "unchanged"})),
        build_override_policy(
            "Application",
            json!([build_secret_rule("/spec/values/token")]),
        ),
    ]
}

#[test]
fn previews_render_a_local_chart_with_each_members_values_and_apis() {
    let fixture = PreviewFixture::new();
    let greeting_rule = json!({
        "variables": true,
        "overriders": {"merge": {"spec": {"values": {"greeting": "hello ${cluster.region}"}}}},
    });
    let image_rule = json!({
        "overriders": {"imageOverrider": [{"component": "Tag", "operator": "replace", "value": "8"}]},
    });
    fixture.write_inputs(
        "app.json",
        json!({"values": {"removable": null}, "valuesFrom": [{"secretRef": {"name": "values"}}]}),
        &[
            build_secret(
                "shop",
                "values",
                json!({"values.yaml": "host: private-host"}),
            ),
            build_override_policy("Application", json!([greeting_rule])),
            build_override_policy("Deployment", json!([image_rule])),
        ],
    );
    assert_eq!(
        fixture.render_object("eu", "ConfigMap")["data"],
        json!({"greeting": "hello eu", "chartVersion": "1.0.0", "kubeVersion": "v1.33.1", "hasWidgets": "true"})
    );
    assert_eq!(
        fixture.render_object("us", "ConfigMap")["data"]["hasWidgets"],
        "false"
    );
    assert_eq!(
        decode_secret_text(&fixture.render_object("us", "Secret"), "url").unwrap(),
        "postgres://web:generated@private-host/web"
    );

    let explanation = fixture
        .run_command("explain application/web -f app.json clusters --cluster eu")
        .expect_success();
    assert_contains_all(
        &explanation,
        &[
            "spec.values.greeting",
            "OverridePolicy shop/application, rule 0 (app.json:4): \"hello eu\"  <- wins",
            "spec.valuesFrom[0], Secret shop/values: \"***\"  <- wins",
            "Renders Deployment shop/web",
            "OverridePolicy shop/deployment, rule 0",
        ],
    );
    assert!(!explanation.contains("private-host"), "{explanation}");
    fixture
        .run_command("lint --strict -f app.json clusters")
        .expect_success();
}

#[test]
fn previews_print_no_value_from_a_secret_by_default() {
    let fixture = PreviewFixture::new();
    fixture.write_inputs("base.json", json!({}), &build_token_objects("hunter2"));
    fixture.write_inputs("app.json", json!({}), &build_token_objects("hunter3"));
    let unchanged = fixture.run_command("diff -f base.json clusters --base base.json clusters");
    assert_eq!(unchanged.expect_success(), "");

    let diff_command = "diff -f app.json clusters --base base.json clusters";
    let diff = fixture.run_command(diff_command).stdout;
    assert_contains_all(
        &diff,
        &["Deployment shop/web", "name: TOKEN", "*** (after)"],
    );
    assert!(!diff.to_lowercase().contains("hunter"), "{diff}");
    let shown_diff = fixture
        .run_command(&format!("{diff_command} --show-secrets"))
        .stdout;
    assert_contains_all(&shown_diff, &["token-HUNTER2", "token-HUNTER3"]);

    // The chart's error quotes the token after transforming it.
    let spec = json!({"values": {"greeting": "fail"}});
    fixture.write_inputs("app.json", spec, &build_token_objects("hunter2"));
    let findings = fixture.run_command("lint -f app.json clusters").stdout;
    assert_contains_all(
        &findings,
        &["web/templates/objects.yaml", "rejected token REDACTED"],
    );
    assert!(!findings.to_lowercase().contains("hunter"), "{findings}");

    for (selected_kind, path, expected) in [
        (
            "Deployment",
            "/spec/paused",
            "valueFrom cannot write /spec/paused of a Deployment",
        ),
        (
            "Secret",
            "/data/token",
            "valueFrom cannot patch a rendered object",
        ),
    ] {
        let policy = build_override_policy(selected_kind, json!([build_secret_rule(path)]));
        fixture.write_inputs("app.json", json!({}), &[policy]);
        assert_contains_all(
            &fixture
                .run_command("render -f app.json clusters")
                .expect_failure(),
            &[expected],
        );
    }
}

#[test]
fn helm_process_is_limited_in_time_memory_and_network_access() {
    let fixture = PreviewFixture::new();
    fixture.write_inputs("app.json", json!({}), &[]);
    let render_template = |template: &str, timeout: &str| {
        write_file(&fixture.directory, "chart/templates/faulty.yaml", template);
        let mut command = fixture.build_command("render -f app.json clusters/eu.json");
        command
            .env("PENNANT_RENDER_TIMEOUT", timeout)
            .run_to_completion()
    };
    for (template, timeout, expected) in [
        (
            "{{ range 100000 }}{{ range 100000 }}{{ end }}{{ end }}",
            "3s",
            "timed out after 3s",
        ),
        (
            "{{ $list := until 2000000000 }}",
            "60s",
            "exceeded the memory limit of 512 MiB",
        ),
        (
            "kind: ConfigMap\napiVersion: v1",
            "60s",
            "web/templates/faulty.yaml: metadata.name is missing",
        ),
    ] {
        assert_contains_all(
            &render_template(template, timeout).expect_failure(),
            &[expected],
        );
    }

    let server = ChartRepository::start_with_versions(&[]);
    let schema = json!({"$ref": format!("http://{}/schema.json", server.address)});
    write_file(
        &fixture.directory,
        "chart/values.schema.json",
        schema.to_string(),
    );
    render_template("", "60s").expect_success();
    assert_eq!(server.request_count.load(Ordering::Relaxed), 0);
    write_file(
        &fixture.directory,
        "chart/values.schema.json",
        r#"{"required": ["absent"]}"#,
    );
    assert_contains_all(
        &render_template("", "60s").expect_failure(),
        &["missing property 'absent'"],
    );
}

#[test]
fn documented_previews_of_the_example_run_offline() {
    let run_example = |command: &str| {
        build_pennant_command()
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .args(parse_documented_arguments("applications", command))
            .run_to_completion()
            .expect_success()
    };
    let manifests =
        run_example("pennant render -f examples/store examples/clusters.yaml --cluster eu-1");
    assert_contains_all(
        &manifests,
        &["image: eu.registry.example/store:1.0", "replicas: 5"],
    );
    let explanation =
        run_example("pennant explain application/store -f examples/store examples/clusters.yaml");
    assert_contains_all(
        &explanation,
        &[
            "spec.values.currency",
            "OverridePolicy store/by-region, rule 1",
        ],
    );
    run_example("pennant lint --strict -f examples/store examples/clusters.yaml");
}
