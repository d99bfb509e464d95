//! Seeded fuzzing of templates and template functions.

use super::*;

pub(super) fn render_template(text: &str) -> Result<TemplateOutput, String> {
    let inputs = TemplateInputs {
        context: Context::from(values::from_json(
            &serde_json::json!({"list": [1, "a"], "map": {"name": "é"}}),
        )),
        context_bytes: 0,
        has_secret_reference: false,
        namespace: "shop".into(),
        credential_key: crate::api::SECRET.build_key("shop", "credential"),
        env_sources: HashMap::new(),
        functions: Default::default(),
    };
    TemplateFile::from_source("fuzz".into(), text.into()).render_output(
        &Arc::new(inputs),
        "fuzz",
        &GeneratedSecrets::new_placeholder(),
        None,
    )
}

fn assert_output_within_limit(text: &str) {
    assert!(
        render_template(text)
            .ok()
            .is_none_or(|output| output.text.len() <= MAX_CONFIG_MAP_BYTES)
    );
}

#[test]
fn fuzzed_templates_do_not_panic_or_exceed_output_limit() {
    let samples = [
        "{{- range $i, $e := until 3 }}{{ if eq $i 1 }}{{ printf \"%05d %q\" $i $.map.name }}{{ \
         else }},{{ end }}{{ end -}}",
        "{{ define \"t\" }}{{ . | quote }}{{ end }}{{ with .map }}{{ template \"t\" .name }}{{ \
         end }}{{/* note */}}",
        "{{ $x := dict \"a\" (list 1 2.5 'c' `raw`) }}{{ $x = toYaml $x | nindent 2 }}{{ index \
         .list 1 }}{{ len $x }}",
    ];
    assert_eq!(
        samples.map(|sample| render_template(sample).err()),
        [None, None, None]
    );
    crate::api::fuzzer::fuzz_text(
        &samples,
        &[
            "{{",
            "}}",
            "(",
            ")",
            "|",
            "$",
            ".",
            "\"",
            "%",
            "{{ end }}",
            "0x",
            "\\",
        ],
        500,
        assert_output_within_limit,
    );
}

#[test]
fn template_functions_do_not_panic_on_fuzzed_arguments() {
    let arguments = [
        "0",
        "-1",
        "3",
        "9223372036854775807",
        "-9223372036854775808",
        "1.5",
        "1e308",
        "\"\"",
        "\"é.(\"",
        "\"8Gi\"",
        "nil",
        "true",
        ".list",
        ".map",
        "(list)",
        "(dict)",
    ];
    let mut calls = Vec::new();
    let mut rng = fastrand::Rng::with_seed(1);
    for (name, _) in sprig::FUNCTIONS.iter().chain(kubeblocks::FUNCTIONS) {
        for count in [0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3] {
            let call_arguments: Vec<&str> =
                (0..count).filter_map(|_| rng.choice(arguments)).collect();
            calls.push(format!("{{{{ {name} {} }}}}", call_arguments.join(" ")));
        }
    }
    let tokens = arguments.map(|argument| format!(" {argument} "));
    let calls: Vec<&str> = calls.iter().map(String::as_str).collect();
    crate::api::fuzzer::fuzz_text(
        &calls,
        &tokens.each_ref().map(String::as_str),
        500,
        assert_output_within_limit,
    );
}
