//! Programs that are built with a sanitizer get its verdict on their own code, and on nothing else.

use uhca_tests::Sandbox;

/// Each sanitizer, a case of tests/programs/sanitized.c that it must catch, and its words for that.
const FAULTS: [(&str, &str, &str); 4] = [
    ("address", "overflow", "heap-buffer-overflow"),
    ("thread", "race", "data race"),
    ("leak", "leak", "detected memory leaks"),
    ("undefined", "undefined", "signed integer overflow"),
];

fn only_real_faults_are_reported(compiler: &str) {
    let sandbox = Sandbox::new(&[compiler]);
    for (sanitizer, fault, words) in FAULTS {
        let program =
            sandbox.program_with("sanitized", compiler, &format!("-fsanitize={sanitizer}"));
        for (options, case) in [(&[][..], "correct"), (&[], "traffic"), (&["--wire"], "correct")] {
            let output = sandbox.run_with(options, [&program, case]).succeed();
            assert_eq!(output.stderr, "", "{sanitizer} {case} {options:?}");
        }
        sandbox.run([&program, fault]).output().assert_contains(words);
    }
}

#[test]
fn gcc_reports_only_real_faults() {
    only_real_faults_are_reported("gcc");
}

#[test]
fn clang_reports_only_real_faults() {
    only_real_faults_are_reported("clang");
}

#[test]
fn the_users_options_hold() {
    let sandbox = Sandbox::new(&["gcc"]);
    let program = sandbox.program_with("sanitized", "gcc", "-fsanitize=address");
    let outside = sandbox.run([&program, "overflow"]).env("ASAN_OPTIONS", "exitcode=42");
    let inside = sandbox.run(["env", "ASAN_OPTIONS=exitcode=42", &program, "overflow"]);
    for command in [outside, inside] {
        assert_eq!(command.output().status.code(), Some(42));
    }
}
