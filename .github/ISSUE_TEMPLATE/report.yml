name: A problem, or a result from your machine
description: Something fails, or you have run anyreduce on two GPUs, Windows or a Jetson.
body:
  - type: markdown
    attributes:
      value: >
        A pass helps too: we lack most of the hardware that anyreduce is for.
        Both reports leave out your user name, home folder and host name.
        Where `anyreduce` is not found, write `python -m anyreduce`.
  - type: textarea
    id: what
    attributes:
      label: What happened?
      description: For a problem, give the command, what you expected, and the whole error.
    validations:
      required: true
  - type: textarea
    id: test
    attributes:
      label: Output of `anyreduce test --json`
      description: It takes about a minute. If it is too long, attach it above as a file.
      render: json
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: Output of `anyreduce doctor --json`
      render: json
    validations:
      required: true
