//! The shipped PostgreSQL definition: logins, TLS, Patroni's objects, parameters and versions.

use super::*;

const DEFINITION: &str = include_str!("../../../../policies/databases/postgresql.yaml");
const EXAMPLE: &str = include_str!("../../../../policies/databases/examples/postgresql.yaml");
const DEFINITION_0_1_0: &str = include_str!("../../../../tests/lab/fixtures/0.1.0/postgresql.yaml");

fn parse_objects(text: &str) -> Vec<Value> {
    let documents = manifest::parse_manifests("", text).unwrap().into_iter();
    documents.map(|document| document.object).collect()
}

fn load_fixture() -> RenderFixture {
    RenderFixture {
        objects: parse_objects(DEFINITION),
        database: parse_objects(EXAMPLE).remove(0),
    }
}

fn set_parameter(name: &str, value: &str) -> RenderFixture {
    let patch = json!({"annotations": {format!("postgresql.pennant.dev/{name}"): value}});
    load_fixture().patch_database("/metadata", &patch.to_string())
}

fn render_pod_template(fixture: &RenderFixture) -> Value {
    fixture
        .render_objects()
        .get("StatefulSet", "orders-postgresql")["spec"]["template"]
        .clone()
}

fn render_config_file(fixture: &RenderFixture, file: &str) -> String {
    let objects = fixture.render_objects();
    let config_map = objects.get("ConfigMap", "orders-postgresql-config");
    config_map["data"][file].as_str().unwrap().to_owned()
}

fn collect_update_errors(old: &RenderFixture, new: &RenderFixture) -> Vec<String> {
    let [old, new] = [old, new].map(|fixture| fixture.render_database().storage);
    let errors = new.validate_update_from(&old).err();
    errors.map_or(Vec::new(), |errors| format_errors(&errors.0))
}

#[test]
fn definition_shares_no_object_with_that_of_0_1_0() {
    let old_objects = parse_objects(DEFINITION_0_1_0);
    for object in parse_objects(DEFINITION) {
        let key = object.to_key();
        assert!(old_objects.iter().all(|old| old.to_key() != key), "{key}");
    }
}

#[test]
fn logins_have_distinct_passwords_unless_they_name_the_same_user() {
    let render_passwords = |generated: &GeneratedSecrets| {
        let objects = load_fixture().render_database_with_secrets(generated);
        ["conn", "superuser", "patroni"].map(|login| {
            let secret = objects.get("Secret", &format!("orders-{login}-credential"));
            catalog::extract_text_data(secret)["password"].clone()
        })
    };
    let mut generated = GeneratedSecrets::from_seed("a".into());
    let [application, superuser, patroni] = render_passwords(&generated);
    assert!(application != superuser && superuser != patroni && patroni != application);
    let other_passwords = render_passwords(&GeneratedSecrets::from_seed("b".into()));
    assert!(!other_passwords.contains(&superuser) && !other_passwords.contains(&patroni));

    generated.login = spec::build_string_map([("username", "postgres"), ("password", "adopted")]);
    assert_eq!(
        render_passwords(&generated),
        ["adopted", "adopted", &patroni]
    );
}

#[test]
fn login_with_a_reserved_name_is_rejected() {
    let fixture = load_fixture()
        .patch_component_definition("pennant: {logins: [{name: conn, username: admin}]}");
    assert_line_prefixes(
        &fixture.collect_errors(),
        &["spec.componentSpecs[0]: pennant.logins: \"conn\" requires"],
    );
}

#[test]
fn tls_false_admits_plaintext_clients_and_keeps_the_certificate() {
    for (patch, admits_plaintext) in [("{}", false), ("{tls: false}", true)] {
        let fixture = load_fixture().patch_component(patch);
        let rules = render_config_file(&fixture, "pg_hba.conf");
        assert_eq!(rules.contains("hostnossl"), admits_plaintext, "{patch}");
        let objects = fixture.render_objects();
        assert!(
            objects
                .get("Secret", "orders-postgresql-tls-certs")
                .is_object()
        );
        assert_eq!(
            format_errors(&fixture.try_render_database().warnings),
            [""; 0]
        );
        assert_eq!(collect_update_errors(&load_fixture(), &fixture), [""; 0]);
    }
}

#[test]
fn issuer_cannot_change() {
    let issuer = "issuer: {name: UserProvided, secretRef: {name: own, ca: a, cert: b, key: c}}";
    assert_line_prefixes(
        &collect_update_errors(&load_fixture(), &load_fixture().patch_component(issuer)),
        &["spec.componentSpecs[0].issuer.name: cannot change"],
    );
}

#[test]
fn role_permits_writes_only_to_the_own_pods_and_store() {
    let objects = load_fixture().render_objects();
    let rules = objects.get("Role", "kb-orders")["rules"]
        .as_array()
        .unwrap();
    assert_eq!(rules[0]["verbs"], json!(["get", "list", "watch"]));
    assert_eq!(rules.len(), 3);
    for name in rules[1]["resourceNames"].as_array().unwrap() {
        let config_map = objects.get("ConfigMap", name.as_str().unwrap());
        assert_eq!(
            config_map.get_label("pennant.dev/patroni-scope"),
            Some("orders-postgresql-patroni")
        );
    }
    assert_eq!(rules[2]["resourceNames"][2], "orders-postgresql-2");
    let selector = &objects.get("Service", "orders-postgresql-readonly")["spec"]["selector"];
    assert_eq!(selector[labels::ROLE], "secondary");
}

#[test]
fn only_static_parameters_change_the_pod_template() {
    let initial_template = render_pod_template(&load_fixture());
    for (fixture, is_static) in [
        (set_parameter("work_mem", "8MB"), false),
        (set_parameter("max_conections", "200"), false),
        (load_fixture().patch_component("replicas: 2"), false),
        (set_parameter("max_connections", "200"), true),
        (set_parameter("Max_Connections", "200"), true),
    ] {
        let has_changed = render_pod_template(&fixture) != initial_template;
        assert_eq!(has_changed, is_static, "{}", fixture.database);
    }
}

#[test]
fn parameter_value_stays_on_one_quoted_line() {
    let fixture = set_parameter("application_name", "a'\nport = '1\\");
    let text = render_config_file(&fixture, "postgresql.conf");
    assert_eq!(
        text.lines().last(),
        Some(r"application_name = 'a''\nport = ''1\\'")
    );
}

#[test]
fn parameter_value_keeps_spaces_and_loses_final_newline() {
    let fixture = set_parameter("log_line_prefix", "%m [%p] \n");
    let text = render_config_file(&fixture, "postgresql.conf");
    assert_eq!(text.lines().last(), Some("log_line_prefix = '%m [%p] '"));
}

#[test]
fn reserved_parameters_are_rejected_by_name() {
    for name in ["port", "include_dir", "Archive_Command", "pennant.replicas"] {
        let errors = set_parameter(name, "1").collect_errors();
        let expected = format!("postgresql.pennant.dev/{name}: the parameter is reserved");
        assert!(errors[0].contains(&expected), "{errors:?}");
    }
}

#[test]
fn major_version_cannot_change_in_place() {
    let select_image = |image: &str| {
        let version = json!({
            "apiVersion": "apps.kubeblocks.io/v1alpha1",
            "kind": "ClusterVersion",
            "metadata": {"name": "other"},
            "spec": {
                "clusterDefinitionRef": "postgresql-patroni",
                "componentVersions": [{
                    "componentDefRef": "postgresql",
                    "versionsContext": {"containers": [
                        {"name": "postgresql", "image": image},
                        {"name": "exporter", "image": image},
                    ]},
                }],
            },
        });
        load_fixture()
            .with_object(&version.to_string())
            .patch_database("/spec", "clusterVersionRef: other")
    };
    let old = load_fixture();
    assert_eq!(
        collect_update_errors(&old, &select_image("postgresql:17.9")),
        [""; 0]
    );
    assert_line_prefixes(
        &collect_update_errors(&old, &select_image("postgresql:18")),
        &["spec.clusterVersionRef: cannot change the major version from 17 to 18 in place"],
    );
}
