# An ONNX model in; a verified, timed engine out.
stages:
  parse: {_target_: trtflow.stages.parse.parse}
  profile: {_target_: trtflow.stages.profile.profile}
  batching: {_target_: trtflow.stages.batching.batching}
  optimize: {_target_: trtflow.stages.optimize.optimize}
  convert: {_target_: trtflow.stages.convert.convert}
  build: {_target_: trtflow.stages.build.build}
  serialize: {_target_: trtflow.stages.serialize.serialize}
  precompile: {_target_: trtflow.stages.precompile.precompile}
  validate: {_target_: trtflow.stages.validate.validate}
  benchmark: {_target_: trtflow.stages.benchmark.benchmark}
