use super::*;

fn set_config_template(mut fixture: RenderFixture, text: &str) -> RenderFixture {
    fixture
        .objects
        .iter_mut()
        .find(|object| object.name() == "ledger-config")
        .unwrap()["data"] = json!({"file": text});
    fixture
}

#[track_caller]
fn render_template(fixture: &RenderFixture, text: &str) -> String {
    let objects = set_config_template(fixture.clone(), text).render_objects();
    objects.get("ConfigMap", "books-main-config")["data"]["file"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[test]
fn templates_read_database_fields_and_call_functions() {
    let fixture = RenderFixture::new().patch_component(
        "{enabledLogs: [slow], resources: {requests: {memory: 1Mi}, limits: {cpu: 1100m}}}",
    );
    for (text, expected) in [
        (
            "{{ .cluster.metadata.name }}.{{ .cluster.metadata.namespace }}.{{ .clusterDomain }}",
            "books.shop.cluster.local",
        ),
        (
            "{{ .component.tls }} {{ .component.monitor.enable }} {{ .component.replicas }}",
            "false false 2",
        ),
        (
            r#"{{ hasKey .component "issuer" }} {{ mustHas "slow" .component.enabledLogs }}"#,
            "false true",
        ),
        (
            r#"{{ if index .component "serviceReferences" }}a{{ else }}b{{ end }}"#,
            "b",
        ),
        (
            "{{ .componentResource.memorySize }} {{ .componentResource.coreNum }} {{ \
             .version.metadata.name }}",
            "1073741824 2 ledger-1",
        ),
        (
            "{{ $c := index .podSpec.containers 0 }}{{ getContainerCPU $c }} {{ \
             getContainerRequestMemory $c }}",
            "2 1048576",
        ),
        (
            r#"{{ $c := getContainerByName .podSpec.containers "server" }}{{ (getPortByName $c "sql").containerPort }}"#,
            "5432",
        ),
        (
            r#"{{ $c := index .podSpec.containers 0 }}{{ getVolumePathByName $c "data" }} {{ getEnvByName $c "KB_COMP_NAME" }}"#,
            "/data main",
        ),
        (
            r#"{{ getComponentPVCSizeByName .component "data" }} {{ getComponentPVCSizeByName .component "log" }}"#,
            "2147483648 -1",
        ),
        ("{{ getCAFile }}", "/etc/pki/tls/ca.crt"),
        (
            "{{ range $i, $e := until 5 }}{{ if eq $i 2 }}{{ break }}{{ end }}{{ add1 $e }}{{ end \
             }}",
            "12",
        ),
        (
            "{{ div 7 2 }} {{ max 1 2.9 }} {{ mulf 0.29 100 | int }} {{ round 2.5 0 }} {{ printf \
             \"%dMB\" (mul 2 1.5) }}",
            "3 2 29 3 2MB",
        ),
        (
            r#"{{ "" | default "a" }} {{ 5 | default 1 }} {{ ternary "y" "n" false }} {{ list 1 "b" | join "," | quote }}"#,
            r#"a 5 n "1,b""#,
        ),
        (
            r#"{{ (fromJson "{\"a\": [1]}").a | first }} {{ dict "k" 1 | toJson }} {{ "a\nb" | indent 1 }}"#,
            "1 {\"k\":1}  a\n b",
        ),
        (
            r#"{{/* it's \ }} */}}{{ "a\\b" | replace "\\" "\\\\" }} {{ regexFind `\d+` "}}v15" }} \\"#,
            r"a\\b 15 \\",
        ),
        (
            r#"{{ semverCompare ">=8.0.30 <9" "8.0.33" }} {{ trunc -2 "abc" }} {{ splitList "." "a.b" | last | title }}"#,
            "true bc B",
        ),
    ] {
        assert_eq!(render_template(&fixture, text), expected, "{text}");
    }
}

#[test]
fn buffer_pool_size_depends_on_resource_limits() {
    for (cpu, memory, expected) in [
        ("2", "2Gi", "256M"),
        ("4", "8Gi", "4096M"),
        ("8", "32Gi", "21504M"),
        ("1", "1Gi", "128M"),
    ] {
        let fixture = RenderFixture::new().patch_component(&format!(
            "resources: {{limits: {{cpu: {cpu}, memory: {memory}}}}}"
        ));
        assert_eq!(
            render_template(
                &fixture,
                "{{ callBufferSizeByResource (index .podSpec.containers 0) }}"
            ),
            expected
        );
    }
}

#[test]
fn template_error_names_location_and_omits_secrets() {
    for (text, expected) in [
        (
            "a\n\n{{ if .component.colour }}{{ end }}",
            "line 3: missing key \"colour\"",
        ),
        (
            "a\n{{ (fromJson \"{}\").b.c }}",
            "line 2: missing key \"b\"",
        ),
        ("\n{{ now }}", "line 2: function now not defined"),
        ("{{ div 1 0 }}", "line 1: division by zero"),
        ("{{ failed \"no %s\" \"way\" }}", "line 1: no way"),
        (
            "{{ repeat 99999999 \"ab\" }}",
            "line 1: the result exceeds the size limit of 1 MiB",
        ),
        (
            "{{ join (repeat 2000 \"a\") (until 1000) }}",
            "line 1: the result exceeds the size limit of 1 MiB",
        ),
        (
            "{{ regexReplaceAll \"a+\" (repeat 2000 \"a\") (repeat 1000 \"$0\") }}",
            "line 1: the result exceeds the size limit of 1 MiB",
        ),
        (
            "{{ until 9999999999 }}",
            "line 1: list exceeds the limit of 10000 items",
        ),
        (
            "{{ getEnvByName (index .podSpec.containers 0) \"KB_POD_IP\" }}",
            "line 1: variable KB_POD_IP is available only in",
        ),
        (
            "{{ fail (getEnvByName (index .podSpec.containers 0) \"LOGIN\") }}",
            "line 1: template failed after reading a secret",
        ),
    ] {
        let expected = format!(
            "spec.componentSpecs[0]: ConfigMap default/ledger-config, key file, {expected}"
        );
        assert_line_prefixes(
            &set_config_template(RenderFixture::new(), text).collect_errors(),
            &[&expected],
        );
    }
}

#[test]
fn import_is_restricted_to_template_namespace() {
    let library = "{apiVersion: v1, kind: ConfigMap, metadata: {name: library, namespace: \
                   default}, data: {twice: '{{ mul 2 .arg0 }}', forever: '{{ call \"forever\" \
                   }}'}}";
    let fixture = RenderFixture::new().with_object(library);
    assert_eq!(
        render_template(
            &fixture,
            r#"{{ import "default.library" }}{{ call "twice" 21 }}"#
        ),
        "42"
    );
    let recursive = set_config_template(
        fixture.clone(),
        r#"{{ import "default.library" }}{{ call "forever" }}"#,
    );
    assert!(recursive.collect_errors()[0].contains("key forever"));
    assert!(
        set_config_template(fixture, r#"{{ import "other.library" }}"#).collect_errors()[0]
            .contains("only default.NAME")
    );
}

#[test]
fn service_references_resolve_endpoints_without_cross_namespace_secrets() {
    let descriptor = |namespace: &str, version: &str| {
        let metadata = format!("{{name: zk, namespace: {namespace}}}");
        let spec = format!(
            "{{serviceKind: zk, serviceVersion: '{version}', port: {{value: '2181'}}, endpoint: \
             {{valueFrom: {{secretKeyRef: {{name: zk, key: host}}}}}}}}"
        );
        RenderFixture::new()
            .with_object(&format!(
                "{{apiVersion: apps.kubeblocks.io/v1alpha1, kind: ServiceDescriptor, metadata: \
                 {metadata}, spec: {spec}}}"
            ))
            .with_object(&format!(
                "{{apiVersion: v1, kind: Secret, metadata: {metadata}, stringData: {{host: \
                 zk.example.com}}}}"
            ))
            .patch_component(&format!(
                "serviceRefs: [{{name: registry, serviceDescriptor: zk, namespace: {namespace}}}]"
            ))
    };
    let address = "{{ .component.serviceReferences.registry.spec.endpoint.value }}";
    let objects = set_config_template(descriptor("shop", "3.8"), address).render_objects();
    let config = objects.get("ConfigMap", "books-main-config");
    assert_eq!(
        (
            &config["data"]["file"],
            config.get_annotation(labels::SENSITIVE)
        ),
        (&json!("zk.example.com"), Some("true"))
    );
    assert!(
        descriptor("shop", "2.0").collect_errors()[0]
            .contains("does not accept kind \"zk\" at version \"2.0\"")
    );
    assert!(descriptor("bank", "3.8").collect_errors()[0].contains("Secret of another namespace"));

    let mut fixture =
        RenderFixture::new().patch_component("serviceRefs: [{name: registry, cluster: other}]");
    fixture.objects.push(
        RenderFixture::new()
            .patch_database("/metadata", "name: other")
            .database,
    );
    assert_eq!(
        render_template(&fixture, address),
        "other-main.shop.svc:5432"
    );
    assert!(
        fixture
            .try_render_database()
            .read_keys
            .contains(&crate::api::DATABASE.build_key("shop", "other"))
    );
}
