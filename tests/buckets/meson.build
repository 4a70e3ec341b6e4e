executable('s3-driver', 's3-driver.c', dependencies: [cache, jansson])
