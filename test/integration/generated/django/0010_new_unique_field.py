from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('shop', '0009_replaced_index'),
    ]

    operations = [
        migrations.AddField(
            model_name='order',
            name='serial',
            field=models.TextField(null=True, unique=True),
        ),
    ]
