name: Validate kvgate contracts
description: Check kvgate contracts, and annotate each problem on its line.
inputs:
  files:
    description: Contracts to check, one path or glob on each line. ** stands for any depth of folders.
    default: kvgate.yaml
  strict:
    description: Fail on warnings too (true or false).
    default: "false"
  profile:
    description: Profiles to check the promises against, one FILE or BACKEND=FILE on each line.
    default: ""
  replicas:
    description: With a profile, how many replicas of each backend share the expected traffic.
    default: ""
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
        update-environment: false
    # Inputs reach the script as variables, never as script text.
    - shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -I -m venv "$RUNNER_TEMP/kvgate"
        "$RUNNER_TEMP/kvgate/bin/pip" install --quiet --disable-pip-version-check "$GITHUB_ACTION_PATH"
    - shell: bash
      env:
        FILES: ${{ inputs.files }}
        STRICT: ${{ inputs.strict }}
        PROFILE: ${{ inputs.profile }}
        REPLICAS: ${{ inputs.replicas }}
      run: |
        case "$STRICT" in
          true) options=(--format github --strict) ;;
          false) options=(--format github) ;;
          *) echo "::error title=kvgate::strict must be true or false"; exit 2 ;;
        esac
        while read -r profile; do
          [ -z "$profile" ] || options+=("--profile=$profile")
        done <<< "$PROFILE"
        [ -z "$REPLICAS" ] || options+=("--replicas=$REPLICAS")
        # Python expands the patterns, since the bash of a macOS runner has no **.
        "$RUNNER_TEMP/kvgate/bin/python" -I - "$RUNNER_TEMP/kvgate/bin/kvgate" validate "${options[@]}" <<'END'
        import glob, os, re, sys

        files = []
        for pattern in filter(None, map(str.strip, os.environ["FILES"].splitlines())):
            deep = re.sub(r"(^|/)\*\*(?=[^/])", r"\1**/*", pattern)  # **.yaml, as a workflow's own filters have it
            # A pattern that matches nothing is passed on as it is, and fails as an unreadable file.
            files += sorted(path for path in glob.glob(deep, recursive=True) if not os.path.isdir(path)) or [pattern]
        os.execv(sys.argv[1], [*sys.argv[1:], "--", *dict.fromkeys(files)])
        END
