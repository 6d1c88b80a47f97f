from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('shop', '0003_index_widgets'),
    ]

    operations = [
        migrations.CreateModel(
            name='Customer',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
            ],
            options={
                'db_table': 'customers',
            },
        ),
        migrations.CreateModel(
            name='Order',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('code', models.CharField(max_length=40)),
                ('note', models.TextField(null=True)),
            ],
            options={
                'db_table': 'orders',
                'indexes': [models.Index(fields=['note'], name='orders_note')],
            },
        ),
    ]
